#include "formats/deepspeed/saved_job.hpp"

#include <numeric>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::string_view kBf16Prefix = "bf16_";

}  // namespace

std::optional<OptimizerFile> parse_optimizer_file(std::string_view name) {
  const bool is_bf16 = name.starts_with(kBf16Prefix);
  if (is_bf16) name.remove_prefix(kBf16Prefix.size());
  const std::vector<int64_t> numbers =
      match_numbers("zero_pp_rank_#_mp_rank_#_optim_states.pt", name);
  if (numbers.empty()) return std::nullopt;
  return OptimizerFile{.is_bf16 = is_bf16, .rank = numbers[0]};
}

bool is_optimizer_file(const std::string& name) { return parse_optimizer_file(name).has_value(); }

bool is_model_file(const std::string& name) { return name.ends_with("_model_states.pt"); }

void SavedJob::forbid_reshard(std::string reason) {
  if (why_not_reshardable.empty()) why_not_reshardable = std::move(reason);
}

std::string SavedJob::optimizer_file(int rank) const {
  return fmt::format("{}zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", is_bf16 ? kBf16Prefix : "",
                     rank, rank % sequence_ranks);
}

std::string SavedJob::model_file(int rank) const {
  if (!is_stage_3()) return "mp_rank_00_model_states.pt";
  return fmt::format("zero_pp_rank_{}_mp_rank_{:02}_model_states.pt", rank, rank % sequence_ranks);
}

bool shows_model_parallelism(const std::string& name) {
  if (!name.ends_with("states.pt")) return false;
  if (name.find("expert_") != std::string::npos || name.starts_with("layer_")) return true;
  return name.find("mp_rank_") != std::string::npos && name.find("mp_rank_00") == std::string::npos;
}

std::optional<int64_t> find_sequence_ranks(const Folder& folder) {
  int64_t last_place = 0;
  int64_t size = 0;
  for (const FileInfo& file : folder.listing()) {
    if (file.is_folder) continue;
    std::string_view name = file.name;
    if (name.starts_with(kBf16Prefix)) name.remove_prefix(kBf16Prefix.size());
    std::vector<int64_t> numbers = match_numbers("zero_pp_rank_#_mp_rank_#_optim_states.pt", name);
    if (numbers.empty()) numbers = match_numbers("zero_pp_rank_#_mp_rank_#_model_states.pt", name);
    if (numbers.empty()) {
      if (shows_model_parallelism(file.name)) return std::nullopt;
      continue;
    }
    if (numbers[1] > numbers[0]) return std::nullopt;
    last_place = std::max(last_place, numbers[1]);
    // The first rank of each group is a multiple of the groups' size.
    size = std::gcd(size, numbers[0] - numbers[1]);
  }
  if (last_place == 0) return 1;
  // If there is only one group, every rank is its own place.
  if (size == 0) return limits::kRanks;
  return size > last_place ? std::optional(size) : std::nullopt;
}

NestingPath path_of(const std::string& param, const std::string& state) {
  return state.empty() ? NestingPath{"model", param} : NestingPath{"optim", "state", param, state};
}

Value item_or_none(Value mapping, std::string_view key) {
  const Value* found = pickle::find_item(mapping, key);
  return found != nullptr ? *found : Value();
}

bool is_training_state(pickle::Value name) {
  static const std::set<std::string_view> described = {
      "module",       "buffer_names",        "optimizer",
      "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
      "shared_params"};
  return name.is(pickle::Kind::text) && !described.contains(name.text());
}

bool is_falsy(Value value) {
  if (value.is(Kind::boolean) || value.is(Kind::integer)) return value.integer() == 0;
  if (value.is(Kind::real)) return value.real() == 0;
  if (value.is(Kind::text)) return value.text().empty();
  if (value.is_sequence() || value.is(Kind::dict)) return value.items().empty();
  return value.is(Kind::none);
}

torch_save::PlainTensor require_tensor(Value value) {
  std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(value);
  if (!tensor || tensor->quantization) {
    throw_damage("it has {} where a tensor belongs", pickle::describe_kind(value));
  }
  return std::move(*tensor);
}

pickle::Values states_by_group(Value inner, size_t group_count) {
  pickle::Values states(group_count);
  const auto set = [&](int64_t group, Value state) {
    if (group < 0 || group >= std::ssize(states)) {
      throw_cannot_run("its optimizer has state number {} and only {} flat groups", group,
                       group_count);
    }
    states[group] = state;
  };
  // An elastic checkpoint has a list of the groups' states in place of a state dict.
  if (inner.is_sequence()) {
    for (int64_t group = 0; group < std::ssize(inner.items()); ++group) {
      set(group, inner.items()[group]);
    }
  }
  for_each_item(item_or_none(inner, "state"),
                [&](Value group, Value state) { set(group.integer(), state); });
  return states;
}

void replace_item(Value mapping, std::string_view key, Value value) {
  if (Value* found = pickle::find_item(mapping, key)) *found = value;
}

Value ordered_dict(pickle::Document& document, pickle::Values items) {
  const Value type =
      document.make(Kind::global, {document.text("collections"), document.text("OrderedDict")});
  const Value made = document.make(Kind::call, {type, document.make(Kind::tuple)});
  made.set_part(pickle::ObjectPart::dict_items, document.make(Kind::dict, std::move(items)));
  return made;
}

}  // namespace shardkit::deepspeed
