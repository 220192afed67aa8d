#include "lib/layout/flat_params.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

/// A unit's own setting if it has one, else the file's; null if neither gives it.
const Json* find_setting(const Json& unit, const Json& root, const char* name) {
  for (const Json* holder : {&unit, &root}) {
    if (holder->contains(name) && !(*holder)[name].is_null()) return &(*holder)[name];
  }
  return nullptr;
}

DType read_compute_dtype(const Json& unit, const Json& root, bool is_needed) {
  for (const char* field : {"mp_dtype", "dtype"}) {
    const Json* value = find_setting(unit, root, field);
    if (value == nullptr) continue;
    std::string_view name = json_string(*value, field);
    constexpr std::string_view kModulePrefix = "torch.";
    if (name.starts_with(kModulePrefix)) name.remove_prefix(kModulePrefix.size());
    if (const std::optional<DType> dtype = find_dtype(name)) return *dtype;
    throw_invalid("{} is no dtype", quote(shorten(name, 40)));
  }
  if (!is_needed) return DType::float32;
  throw_invalid(
      R"(with "use_orig_params" and no offsets, "dtype" is needed to tell the alignment)");
}

FlatParam read_flat_param(const Json& value) {
  require_known_members(value, {"name", "shape", "offset", "channels_last"});
  FlatParam param{
      .name = json_string(json_member(value, "name"), "\"name\""),
      .shape = json_counts(json_member(value, "shape"), "\"shape\""),
      .offset = value.contains("offset") ? json_count(value["offset"], "\"offset\"") : 0,
      .channels_last = value.contains("channels_last") &&
                       json_boolean(value["channels_last"], "\"channels_last\"")};
  require_key_length(param.name.size());
  const std::optional<int64_t> count = checked_volume(param.shape);
  if (!count || *count > limits::kTensorBytes || param.offset > limits::kTensorBytes) {
    throw_invalid("{} is past the limit of a tensor's size", quote(param.name));
  }
  if (param.channels_last && param.shape.size() != 4 && param.shape.size() != 5) {
    throw_invalid("{} cannot be channels_last with {}", quote(param.name),
                  count_of(std::ssize(param.shape), "dim"));
  }
  return param;
}

/// Whether there is padding between the parameters. Throws if they overlap.
bool has_inner_padding(const FlatUnit& unit) {
  bool padded = false;
  int64_t end = 0;
  for (const FlatParam& param : unit.params) {
    if (param.offset < end) {
      throw_invalid("{} starts at {}, inside the parameter before it", quote(param.name),
                    param.offset);
    }
    padded = padded || param.offset > end;
    end = param.offset + volume(param.shape);
  }
  return padded;
}

void read_offsets(const Json& value, const Json& root, FlatUnit& unit) {
  const Json::array_t& params = json_array(json_member(value, "params"), "\"params\"");
  for (const Json& param : params) unit.params.push_back(read_flat_param(param));
  const auto offsets_given = std::count_if(
      params.begin(), params.end(), [](const Json& param) { return param.contains("offset"); });
  if (params.empty()) throw_invalid("it has no parameters");
  if (offsets_given != 0 && offsets_given != std::ssize(params)) {
    throw_invalid("give every parameter an offset, or none");
  }

  const Json* setting = find_setting(value, root, "use_orig_params");
  unit.use_orig_params = setting != nullptr && json_boolean(*setting, "\"use_orig_params\"");
  if (offsets_given == 0) {
    assign_offsets(unit, read_compute_dtype(value, root, unit.use_orig_params));
  }
  const bool inner_padding = has_inner_padding(unit);
  const int64_t numel =
      value.contains("numel") ? json_count(value["numel"], "\"numel\"") : unit.used_elements();
  if (numel < unit.used_elements()) {
    throw_invalid("its parameters take {} elements, but its numel is {}", unit.used_elements(),
                  numel);
  }
  if (numel > unit.used_elements() && offsets_given == 0 && !unit.use_orig_params) {
    throw_invalid(
        R"(its parameters take {} elements, but its numel is {}; give their offsets, or "use_orig_params" and "dtype")",
        unit.used_elements(), numel);
  }
  unit.described_elements = numel;
  // Only use_orig_params puts padding inside a unit.
  if (setting == nullptr) unit.use_orig_params = inner_padding || numel > unit.used_elements();
}

void read_flat_unit(const Json& value, const Json& root, FlatUnit& unit) {
  require_known_members(
      value, {"params", "numel", "unit", "shared", "use_orig_params", "dtype", "mp_dtype"});
  require_key_length(unit.name.size());
  if (value.contains("unit")) unit.optimizer_index = json_count(value["unit"], "\"unit\"");
  read_offsets(value, root, unit);
  if (!value.contains("shared")) return;
  std::set<std::string_view> names;
  for (const FlatParam& param : unit.params) names.insert(param.name);
  for (const auto& [name, stored] : json_object(value["shared"], "\"shared\"")) {
    require_key_length(name.size());
    unit.shared.emplace_back(name, json_string(stored, "a shared parameter's stored name"));
    if (!names.contains(unit.shared.back().second)) {
      throw_invalid("{} is tied to {}, which is not among its parameters", quote(name),
                    quote(unit.shared.back().second));
    }
  }
}

}  // namespace

std::vector<size_t> FlatParam::memory_order() const {
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  // The channels are dim 1, and move to the end: NCHW lies in memory as NHWC.
  if (channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Shape FlatParam::strides() const {
  Shape result(shape.size());
  const std::vector<size_t> order = memory_order();
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    result[order[i]] = stride;
    stride *= std::max<int64_t>(shape[order[i]], 1);
  }
  return result;
}

int64_t FlatUnit::used_elements() const {
  return params.back().offset + volume(params.back().shape);
}

int64_t FlatUnit::padded(int world_size) const { return round_up(used_elements(), world_size); }

int64_t FlatUnit::elements(int world_size) const {
  return use_orig_params ? padded(world_size) : used_elements();
}

void assign_offsets(FlatUnit& unit, DType compute_dtype) {
  constexpr int64_t kAlignmentBytes = 16;
  if (!is_floating(compute_dtype)) {
    throw_invalid("FSDP flattens no {} parameters", dtype_name(compute_dtype));
  }
  const int64_t alignment =
      unit.use_orig_params ? kAlignmentBytes / element_bytes(compute_dtype) : 1;
  int64_t end = 0;
  for (FlatParam& param : unit.params) {
    if (param.shape.empty()) {
      throw_invalid("FSDP flattens no scalar, such as {}", quote(param.name));
    }
    param.offset = round_up(end, alignment);
    end = param.offset + volume(param.shape);
    if (end > limits::kTensorBytes) throw_invalid("it is past the limit of a tensor's size");
  }
  if (end == 0) throw_invalid("it has no elements");
}

FlatShard shard_of(const FlatUnit& unit, int world_size, int rank) {
  const int64_t length = unit.padded(world_size) / world_size;
  const int64_t begin = rank * length;
  FlatShard shard{.padding =
                      length - torch_chunk(unit.elements(world_size), world_size, rank).size};
  for (size_t i = 0; i < unit.params.size(); ++i) {
    const int64_t param_begin = unit.params[i].offset;
    const int64_t param_end = param_begin + volume(unit.params[i].shape);
    if (param_begin >= begin + length || param_end <= begin) continue;
    const int64_t first = std::max(begin, param_begin);
    const int64_t end = std::min(begin + length, param_end);
    shard.parts.push_back({.param = i,
                           .elements = {.begin = first - param_begin, .size = end - first},
                           .offset_in_shard = first - begin});
  }
  return shard;
}

std::vector<FlatUnit> parse_flat_params(const std::string& name, std::string_view text) {
  std::vector<FlatUnit> units;
  try {
    const Json root = parse_json(text);
    require_known_members(root, {"flat_params", "use_orig_params", "dtype", "mp_dtype", "comment"});
    for (const auto& [key, value] :
         json_object(json_member(root, "flat_params"), "\"flat_params\"")) {
      units.push_back({.name = key, .optimizer_index = std::ssize(units)});
      read_flat_unit(value, root, units.back());
    }
    if (units.empty()) throw_invalid("it lists no flat parameter");
  } catch (const Fault& fault) {
    throw_cannot_run("{}: {}{}", printable(name),
                     units.empty() ? "" : quote(shorten(units.back().name, 200)) + ": ",
                     fault.what());
  }
  return units;
}

}  // namespace shardkit
