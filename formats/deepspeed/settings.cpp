#include "formats/deepspeed/writer.hpp"

#include <algorithm>
#include <array>

#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

[[noreturn]] void throw_unknown_setting(std::string_view name) {
  throw_cannot_run("ds_config's {} decides the layout, and its value is not understood", name);
}

/// DeepSpeed parses its config with pydantic, which also takes numbers and words for booleans.
bool flag_of(Value zero, std::string_view name) {
  const Value value = item_or_none(zero, name);
  if (value.is(Kind::text)) {
    constexpr std::array kTrue = {"1", "on", "t", "true", "y", "yes"};
    constexpr std::array kFalse = {"0", "off", "f", "false", "n", "no", "auto"};
    const std::string word = lower_case(value.text());
    if (std::ranges::count(kTrue, word) > 0) return true;
    if (std::ranges::count(kFalse, word) > 0) return false;
    throw_unknown_setting(name);
  }
  if (value.has_node()) throw_unknown_setting(name);
  return !is_falsy(value);
}

std::optional<double> number_of(Value value) {
  if (value.is(Kind::real)) return value.real();
  if (value.is(Kind::integer)) return static_cast<double>(value.integer());
  const std::optional<int64_t> parsed =
      value.is(Kind::text) ? parse_integer(value.text()) : std::nullopt;
  if (parsed) return static_cast<double>(*parsed);
  return std::nullopt;
}

std::optional<int64_t> batch_size_of(Value config, std::string_view name) {
  // The limit keeps the product of two sizes and the ranks within 64 bits.
  constexpr int64_t kLargest = 1 << 20;
  const Value value = item_or_none(config, name);
  if (!value.is(Kind::integer) || value.integer() < 1 || value.integer() > kLargest) {
    return std::nullopt;
  }
  return value.integer();
}

}  // namespace

Settings read_settings(Value ds_config) {
  if (pickle::mapping_items(ds_config) == nullptr) return {};
  const Value zero = item_or_none(ds_config, "zero_optimization");
  Settings settings{.is_known = true,
                    .packing = {.round_robin = flag_of(zero, "round_robin_gradients"),
                                .aligned = flag_of(zero, "parameter_alignment")},
                    .train_batch = batch_size_of(ds_config, "train_batch_size"),
                    .micro_batch = batch_size_of(ds_config, "train_micro_batch_size_per_gpu"),
                    .accumulation_steps = batch_size_of(ds_config, "gradient_accumulation_steps")};
  const Value size = item_or_none(zero, "sub_group_size");
  if (size.is(Kind::none) || size.is_text("auto")) return settings;
  const std::optional<double> number = number_of(size);
  if (!number) throw_unknown_setting("sub_group_size");
  settings.sub_group_size = *number;
  return settings;
}

std::string describe_batch_sizes(const Settings& settings, int old_world_size, int world_size) {
  const std::string rule = fmt::format(
      "train_batch_size must equal train_micro_batch_size_per_gpu x gradient_accumulation_steps x "
      "{}",
      world_size);
  const int64_t per_rank =
      settings.micro_batch.value_or(1) * settings.accumulation_steps.value_or(1);
  if (!settings.train_batch) {
    if (!settings.micro_batch) return "the job's " + rule;
    return fmt::format(
        "ds_config sets no train_batch_size, so the global batch goes from {} to {}; change "
        "train_micro_batch_size_per_gpu or gradient_accumulation_steps to keep it",
        per_rank * old_world_size, per_rank * world_size);
  }
  const int64_t batch = *settings.train_batch;
  if (settings.micro_batch && settings.accumulation_steps) {
    return fmt::format(
        "{}, and the job had {}, {} and {}; change one of them, or where train_batch_size is "
        "\"auto\", expect a global batch of {}",
        rule, batch, *settings.micro_batch, *settings.accumulation_steps, per_rank * world_size);
  }
  if (batch % (per_rank * world_size) != 0) {
    return fmt::format("{}, which its {} cannot; DeepSpeed will not start until that is changed",
                       rule, batch);
  }
  return fmt::format("train_batch_size stays {}, so each rank takes {} a step, where it took {}",
                     batch, count_of(batch / world_size, "sample"), batch / old_world_size);
}

}  // namespace shardkit::deepspeed
