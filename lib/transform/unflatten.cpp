#include "lib/transform/unflatten.hpp"

#include <algorithm>
#include <map>

#include "lib/base/crc.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/layout/layout.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/transform/flat_space.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kFlatParamName = "_flat_param";

/// An entry that is laid out as one unit: its flat parameter, or one moment of its optimizer.
struct FlatRole {
  const FlatUnit* unit = nullptr;
  /// What stands before a parameter's name in the key of its part.
  std::string prefix;
  /// What stands after the parameter's name, such as "exp_avg". Empty for the flat parameter
  /// itself.
  std::string moment;

  [[nodiscard]] std::string key_of_part(const std::string& name) const {
    return prefix + name + (moment.empty() ? "" : "." + moment);
  }
};

using UnitsByName = std::map<std::string, const FlatUnit*, std::less<>>;

/// Where the longest run of whole steps begins that ends `stem` and names a unit.
std::optional<size_t> find_unit_name(std::string_view stem, const UnitsByName& units) {
  size_t start = 0;
  while (!units.contains(stem.substr(start))) {
    const size_t dot = stem.find('.', start);
    if (dot == std::string_view::npos) return std::nullopt;
    start = dot + 1;
  }
  return start;
}

/// A key is PREFIX.UNIT, or PREFIX.UNIT.MOMENT. A unit goes by its name or by its number.
FlatRole role_of_key(std::string_view key, const UnitsByName& by_name,
                     const UnitsByName& by_number) {
  const bool is_moment = !key.ends_with(kFlatParamName);
  const std::string_view stem = is_moment ? key.substr(0, key.rfind('.')) : key;
  const UnitsByName& units = stem.ends_with(kFlatParamName) ? by_name : by_number;
  const std::optional<size_t> start = find_unit_name(stem, units);

  // The root unit's name ends the name of every other unit too. A key that is nested more deeply
  // than "model._flat_param" or "optim.state._flat_param" is of a unit that the file lacks.
  const int64_t most_dots_of_root = is_moment ? 2 : 1;
  const bool only_looks_like_root = start && stem.substr(*start) == kFlatParamName &&
                                    std::count(stem.begin(), stem.end(), '.') > most_dots_of_root;
  if (!start || only_looks_like_root) {
    throw_cannot_run("--flat-params has no unit for {}", quote(key));
  }
  return {.unit = units.find(stem.substr(*start))->second,
          .prefix = std::string(stem.substr(0, *start)),
          .moment = std::string(key.substr(std::min(stem.size() + 1, key.size())))};
}

/// The roles of the flat entries, by stored key.
std::map<std::string, FlatRole> find_flat_roles(const StateDict& state_dict,
                                                std::span<const FlatUnit> units) {
  UnitsByName by_name;
  UnitsByName by_number;
  for (const FlatUnit& unit : units) {
    by_name.emplace(unit.name, &unit);
    const bool is_new = by_number.emplace(std::to_string(unit.optimizer_index), &unit).second;
    if (!is_new) {
      throw_cannot_run("--flat-params gives two units the number {}", unit.optimizer_index);
    }
  }
  std::map<std::string, FlatRole> roles;
  for (const Entry& entry : state_dict.entries()) {
    if (is_flat(entry)) {
      roles.emplace(entry.stored_key(), role_of_key(entry.stored_key(), by_name, by_number));
    }
  }
  return roles;
}

void require_fit(const Entry& entry, const FlatUnit& unit, int world_size) {
  const int64_t length = entry.shape[0];
  // Under hybrid sharding there are fewer shards than ranks.
  if (entry.traits().joined_from_ranks && !entry.replicas().empty()) {
    world_size = static_cast<int>(entry.chunks().size());
  }
  if (length != unit.used_elements() && length != unit.padded(world_size) &&
      length != unit.described_elements) {
    throw_cannot_run(
        "--flat-params does not fit: {} has {} elements, but the parameters of {} take {}",
        quote(entry.key), entry.shape[0], quote(unit.name), unit.used_elements());
  }
}

/// The flat entry's path as far as the role's prefix, and then the parameter's name.
NestingPath path_of_part(const Entry& flat, const FlatRole& role, const std::string& name) {
  if (!flat.has_path()) return {};
  NestingPath path;
  for (const PathStep& step : flat.unpack_path()) {
    path.push_back(step);
    if (join_path(path) + "." != role.prefix) continue;
    path.emplace_back(name);
    if (!role.moment.empty()) path.emplace_back(role.moment);
    return path;
  }
  return {role.key_of_part(name)};
}

/// Adds entries to a builder that are views of the flat entries of `source`, whose storage it
/// shares.
class FlatCarver {
 public:
  FlatCarver(const StateDict& source, StateDictBuilder& builder)
      : source_(source, runtime_), reader_(source_), builder_(builder) {}

  void add_parts(const Entry& flat, const FlatRole& role) {
    const std::optional<FlatSpace> space = space_of(flat);
    const auto add = [&](const FlatParam& param, const std::string& name) {
      Entry part({.key = role.key_of_part(name), .dtype = flat.dtype, .shape = param.shape},
                 path_of_part(flat, role, name),
                 {.split_dim = param.shape.empty() ? std::nullopt : std::optional<size_t>(0)});
      if (builder_.so_far().find(part.key) != nullptr) {
        throw_cannot_run("--flat-params names {} twice", quote(part.key));
      }
      add_carved(std::move(part), space,
                 {.flat_begin = param.offset,
                  .length = volume(param.shape),
                  .memory_order = param.memory_order()});
    };
    for (const FlatParam& param : role.unit->params) {
      add(param, param.name);
      for (const auto& [tied, stored] : role.unit->shared) {
        if (stored == param.name && role.moment.empty()) add(param, tied);
      }
    }
  }

  /// Adds the flat entry again with `length` elements, of which those from `used` on are zeros.
  void add_resized(const Entry& flat, int64_t used, int64_t length) {
    TensorTraits traits = flat.traits();
    traits.split_dim = 0;
    const size_t position =
        add_carved(flat.emptied({length}, traits), space_of(flat), {.length = used});
    if (length > used) builder_.add_chunk(position, Box{{used}, {length - used}}, add_zeros());
  }

 private:
  size_t add_carved(Entry entry, const std::optional<FlatSpace>& space,
                    const FlatSpace::Stretch& stretch) {
    if (!space) entry.mark_unusable();
    const size_t position = builder_.add_entry(std::move(entry));
    if (space) space->carve(builder_, position, stretch);
    return position;
  }

  /// A chunk that shows zeros however large its box is, since its stride is 0.
  Chunk add_zeros() {
    const std::string widest_element(element_bytes(DType::complex128), '\0');
    const uint32_t file = builder_.add_file(
        {.content = std::make_shared<MemoryBytes>(widest_element), .synthetic = true});
    return {.record = builder_.add_record({.stored = {0, std::ssize(widest_element)},
                                           .file = file,
                                           .crc = crc_of(widest_element),
                                           .bare = true}),
            .view = builder_.add_view({.strides = {0}})};
  }

  /// If the flat entry is damaged, this reports a finding about the whole state dict and returns
  /// nothing.
  std::optional<FlatSpace> space_of(const Entry& flat) {
    Findings findings;
    check_geometry(flat, /*report_gaps=*/!source_.state_dict().incomplete(), findings);
    FlatSpace space;
    try {
      for_each_copy(flat, [&](ChunkRef copy) {
        if (copy.box().empty() || flat.unusable() || findings.has_errors()) return;
        Chunk chunk = copy.chunk();
        if (!copy.has_own_view()) chunk.view = builder_.add_view(view_in_header(copy));
        space.add(copy.box().begin(0), copy.box().size(0), chunk);
      });
    } catch (const DamagedError& damage) {
      findings.add(damage.findings()[0]);
    }
    for (const Finding& finding : findings.listed()) builder_.report(finding, KeyScope());
    if (flat.unusable() || findings.has_errors()) return std::nullopt;
    return space;
  }

  View view_in_header(ChunkRef chunk) {
    // Any view will do for a record that cannot be read. The check of the index reports it later,
    // under the parameters' names.
    if (!source_.state_dict().can_read(chunk.chunk().record)) return {.strides = {1}};
    const TensorHeader header =
        with_file_context(source_.state_dict(), chunk, [&] { return reader_.peek_header(chunk); });
    if (!header.foreign_type.empty()) {
      throw_cannot_run("{} is a {}, and cannot be unflattened", quote(chunk.entry->key),
                       printable(header.foreign_type));
    }
    return header.view;
  }

  Runtime runtime_;
  Source source_;
  RecordReader reader_;
  StateDictBuilder& builder_;
};

}  // namespace

bool is_flat(const Entry& entry) {
  if (!entry.is_tensor || entry.shape.size() != 1) return false;
  const std::string_view key = entry.stored_key();
  return entry.traits().joined_from_ranks || key.ends_with(kFlatParamName) ||
         key.substr(0, key.rfind('.')).ends_with(kFlatParamName);
}

StateDict unflatten(const StateDict& source, std::span<const FlatUnit> units) {
  const std::map<std::string, FlatRole> roles = find_flat_roles(source, units);
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  for (const IndexFinding& found : source.findings()) {
    // A flat entry's key is about to go, so a finding about it must hold for the whole state dict.
    const bool is_about_flat = !found.scope.keys.empty() && roles.contains(found.scope.keys[0]);
    builder.report(found.finding, is_about_flat ? KeyScope() : found.scope);
  }

  const int world_size = ranks_of(source);
  FlatCarver carver(source, builder);
  for (const Entry& entry : source.entries()) {
    const auto role = roles.find(entry.stored_key());
    if (role == roles.end()) continue;
    require_fit(entry, *role->second.unit, world_size);
    carver.add_parts(entry, role->second);
  }
  for (const Entry& entry : source.entries()) {
    // Under use_orig_params FSDP also stores one rank's fragment under each parameter's name. The
    // whole parameter has taken its place.
    const bool is_replaced =
        roles.contains(entry.stored_key()) || builder.so_far().find(entry.key) != nullptr;
    if (!is_replaced) builder.add_entry(entry);
  }
  return std::move(builder).finish();
}

StateDict repad(const StateDict& source, std::span<const FlatUnit> units, int world_size) {
  const std::map<std::string, FlatRole> roles = find_flat_roles(source, units);
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  builder.keep_findings_of(source);

  const int old_world_size = ranks_of(source);
  FlatCarver carver(source, builder);
  for (const Entry& entry : source.entries()) {
    const auto role = roles.find(entry.stored_key());
    if (role == roles.end()) {
      builder.add_entry(entry);
      continue;
    }
    const FlatUnit& unit = *role->second.unit;
    require_fit(entry, unit, old_world_size);
    carver.add_resized(
        entry, unit.used_elements(),
        entry.traits().joined_from_ranks ? unit.padded(world_size) : unit.elements(world_size));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
