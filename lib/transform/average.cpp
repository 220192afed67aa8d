#include "lib/transform/average.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/weighted_sum.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit {
namespace {

struct ResultType {
  DType dtype = DType::float32;
  Rounding rounding = Rounding::to_nearest;
};

/// Whether `dtype` holds numbers that overflow `other`. bfloat16 has the range of float32.
bool has_wider_range(DType dtype, DType other) {
  const DType one = traits_of(dtype).component;
  const DType two = traits_of(other).component;
  return one != two && (one == DType::float64 || two == DType::float16);
}

class WeightedMean final : public Computation {
 public:
  struct Term {
    size_t input;
    DType dtype;
    double weight;
  };

  /// The weighted sum of the inputs. It requires at least one term.
  WeightedMean(std::vector<Term> terms, ResultType result)
      : terms_(std::move(terms)), result_(result) {
    for (const Term& term : terms_) {
      widest_ = std::max(widest_, element_bytes(term.dtype));
      may_overflow_ |= has_wider_range(term.dtype, result.dtype);
    }
  }

  [[nodiscard]] int64_t scratch_bytes(const Grid& wanted) const override {
    const int64_t inputs = std::min<int64_t>(std::ssize(terms_), kBatchTerms);
    return kept_sum_bytes(wanted) + inputs * input_bytes(wanted);
  }

  /// The inputs pass through the scratch in batches, so their number costs no memory. A batch is
  /// added up block by block, since the sums of a whole tile would not stay in the cache.
  void fill(const Grid& wanted, const ReadInput& read, std::span<char> scratch,
            char* out) const override {
    const std::span<char> kept_sums = scratch.first(kept_sum_bytes(wanted));
    char* const inputs = scratch.subspan(kept_sums.size()).data();
    const int64_t stride = input_bytes(wanted);
    const int64_t count = number_count(wanted);
    alignas(64) std::array<char, kBlockNumbers * kSumBytes> block_sums{};
    for (size_t first = 0; first < terms_.size(); first += kBatchTerms) {
      const auto batch =
          std::span(terms_).subspan(first, std::min(kBatchTerms, terms_.size() - first));
      for (size_t i = 0; i < batch.size(); ++i) read(batch[i].input, wanted, inputs + i * stride);
      for (int64_t at = 0; at < count; at += kBlockNumbers) {
        const std::span<char> room =
            kept_sums.empty() ? block_sums : kept_sums.subspan(at * kSumBytes);
        WeightedSum sum(room.first(std::min(kBlockNumbers, count - at) * kSumBytes),
                        /*is_empty=*/first == 0);
        std::array<WeightedSum::Term, kBatchTerms> alike;
        for (size_t i = 0, waiting = 0; i < batch.size(); ++i) {
          const DType part = traits_of(batch[i].dtype).component;
          alike[waiting++] = {inputs + i * stride + at * element_bytes(part), batch[i].weight};
          if (i + 1 == batch.size() || batch[i + 1].dtype != batch[i].dtype) {
            sum.add(part, std::span(alike).first(std::exchange(waiting, 0)));
          }
        }
        if (first + batch.size() == terms_.size()) round_block(sum, at, out);
      }
    }
  }

 private:
  static constexpr size_t kBatchTerms = WeightedSum::kMostTerms;
  static constexpr int64_t kBlockNumbers = 1024;
  static constexpr int64_t kSumBytes = WeightedSum::kBytesPerNumber;

  [[nodiscard]] int64_t number_count(const Grid& wanted) const {
    return volume(wanted.sizes) * traits_of(result_.dtype).components;
  }

  [[nodiscard]] int64_t input_bytes(const Grid& wanted) const {
    return volume(wanted.sizes) * widest_;
  }

  /// Sums are kept only from one batch to the next.
  [[nodiscard]] int64_t kept_sum_bytes(const Grid& wanted) const {
    return terms_.size() > kBatchTerms ? number_count(wanted) * kSumBytes : 0;
  }

  void round_block(const WeightedSum& sum, int64_t first_number, char* out) const {
    const DType component = traits_of(result_.dtype).component;
    char* const rounded = out + first_number * element_bytes(component);
    sum.round_to(component, result_.rounding, rounded);
    if (may_overflow_ && sum.has_overflowed(component, rounded)) note_overflow();
  }

  std::vector<Term> terms_;
  ResultType result_;
  int64_t widest_ = 0;
  bool may_overflow_ = false;
};

/// A narrowing is left to the writer, which counts the values that it loses.
ResultType choose_result_type(DType of_last, DType output) {
  if (output == of_last || element_bytes(output) > element_bytes(of_last)) return {output};
  if (output == DType::float32) return {DType::float64};
  return {DType::float32, Rounding::for_later_cast};
}

/// The entry of `source` that goes into the mean of `like`.
const Entry& input_for(const Entry& like, const StateDict& last, const StateDict& source) {
  const Entry& input = source.entry(like.key);
  if (!has_a_mean(input) || input.shape != like.shape ||
      traits_of(input.dtype).components != traits_of(like.dtype).components) {
    throw_cannot_run("{} is {} in {}, but {} in {}", quote(like.key), describe_entry(input),
                     printable(source.path()), describe_entry(like), printable(last.path()));
  }
  return input;
}

/// An entry with the boxes and owners of `like`, each of which shows its own part of the record.
Entry laid_out_like(const Entry& like, ComputedRecord record, StateDictBuilder& builder) {
  Entry entry = like.emptied();
  entry.dtype = record.dtype;
  const uint32_t number = builder.add_computed(std::move(record));
  const Box whole = whole_box(like.shape);
  const Shape strides = row_major_strides(like.shape);
  for (size_t i = 0; i < like.chunks().size(); ++i) {
    const BoxView box = like.boxes()[i];
    const int64_t offset = box.empty() ? 0 : offset_in(whole, strides, box.offsets());
    entry.add_chunk(box, {.rank = like.chunks()[i].rank,
                          .record = number,
                          .view = builder.add_view({.offset = offset, .strides = strides})});
  }
  return entry;
}

}  // namespace

bool has_a_mean(const EntryInfo& entry) {
  return entry.is_tensor && is_castable(traits_of(entry.dtype).component) &&
         volume(entry.shape) > 0;
}

AveragedEntries::AveragedEntries(const StateDict& state_dict) {
  for (const Entry& entry : state_dict.entries()) {
    if (entry.role == EntryRole::weight && entry.shape.empty()) {
      learned_scalars_.insert(last_name_of(entry.key));
    }
  }
}

bool AveragedEntries::has(const Entry& entry) const {
  if (!has_a_mean(entry) || tells_progress(entry)) return false;
  switch (entry.role) {
    case EntryRole::training_state: return false;
    case EntryRole::counter: return is_state_of_a_scalar(entry);
    case EntryRole::optimizer_state:
      // An optimizer may keep its loss scaler among its own state.
      return volume(entry.shape) > 1 ||
             role_by_words(last_name_of(module_of(entry.key))) != EntryRole::training_state;
    case EntryRole::per_rank_state:
      return !entry.shape.empty() && role_by_words(entry.key) != EntryRole::training_state;
    default: return true;
  }
}

/// An optimizer's scalars are its counters and settings, but for the moments and the master weight
/// of a learned scalar. The key of these ends with their slot, or with that parameter.
bool AveragedEntries::is_state_of_a_scalar(const Entry& entry) const {
  const std::string_view name = last_name_of(entry.key);
  if (learned_scalars_.empty() || entry.key.find("param_groups") != std::string::npos) return false;
  return learned_scalars_.contains(name) || role_by_words(name) == EntryRole::optimizer_state;
}

StateDict averaged(std::span<const WeightedSource> sources, const Cast& cast) {
  const StateDict& last = *sources.back().state_dict;
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(last);
  builder.keep_findings_of(last);
  // The last source comes first, since the first input tells what origin a tensor is of.
  std::vector<std::pair<WeightedSource, AdoptedStorage>> inputs{{sources.back(), {}}};
  for (const WeightedSource& source : sources.first(sources.size() - 1)) {
    inputs.emplace_back(source, builder.adopt_storage_of(*source.state_dict));
  }

  const AveragedEntries averaged_entries(last);
  builder.reserve_entries(last.entries().size());
  for (const Entry& entry : last.entries()) {
    if (!averaged_entries.has(entry)) {
      builder.add_entry(entry);
      continue;
    }
    const ResultType result = choose_result_type(entry.dtype, cast.dtype_of(entry));
    ComputedRecord record{.dtype = result.dtype, .shape = entry.shape};
    std::vector<WeightedMean::Term> terms;
    for (const auto& [source, storage] : inputs) {
      const Entry& input = input_for(entry, last, *source.state_dict);
      // An input of weight 0 is no term, since 0 times a NaN would still be a NaN.
      if (source.weight != 0) terms.push_back({record.inputs.size(), input.dtype, source.weight});
      record.inputs.push_back(storage.renumbered(input));
    }
    record.computation = std::make_shared<WeightedMean>(std::move(terms), result);
    builder.add_entry(laid_out_like(entry, std::move(record), builder));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
