#include "lib/verdict/zeros.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/key_names.hpp"

namespace shardkit {
namespace {

/// A chunk whose zeros a sound job would not have.
struct SuspectZeros {
  const MatrixZeros* matrix = nullptr;
  uint32_t chunk = 0;
  std::optional<ByteRange> in_file;  ///< Set if only these bytes of the chunk are zeros.

  [[nodiscard]] const Entry& entry() const { return *matrix->entry; }
};

bool is_weight_matrix(const MatrixZeros& matrix) { return matrix.entry->role == EntryRole::weight; }

/// What the profiles say of a matrix by its key.
struct MatrixKind {
  bool is_adapter = false;
  bool starts_at_zero = false;
  bool is_vocabulary = false;
  /// It leaves zero a few rows at a time, as do a gate, and adapters of tokens or of experts.
  bool fills_gradually = false;
};

class MatrixKinds {
 public:
  MatrixKind of(const Entry& entry) {
    const std::string& key = entry.stored_key();
    MatrixKind kind{.is_adapter = adapters_.are_in(key),
                    .starts_at_zero = starting_at_zero_.are_in(key),
                    .is_vocabulary = vocabularies_.are_in(key)};
    kind.fills_gradually =
        kind.starts_at_zero && (!kind.is_adapter || kind.is_vocabulary || entry.shape.size() == 3);
    return kind;
  }

 private:
  KeyNames adapters_{WordList::adapter};
  KeyNames starting_at_zero_{WordList::starts_at_zero};
  KeyNames vocabularies_{WordList::vocabulary};
};

/// The key with `#` for the numbers of its layer and expert. The number in a name such as "w2" is
/// none of those, and nor is that of a module within its layer, as in "layers.3.mlp.2.weight".
std::string series_of_key(const std::string& key) {
  std::vector<std::string> names = split(key, '.');
  bool has_layer = false;
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_number = !names[i].empty() && std::ranges::all_of(names[i], is_digit);
    if (!is_number || (has_layer && i + 2 == names.size())) continue;
    names[i].assign(1, '#');
    has_layer = true;
  }
  return has_layer ? join(names, ".") : Name(key).series();
}

/// Judges weights that are all zeros by their likes, since every layer starts in the same way.
class ZeroWeightJudge {
 public:
  explicit ZeroWeightJudge(std::span<const MatrixZeros> matrices) {
    int64_t count = 0;
    for (const MatrixZeros& matrix : matrices) {
      if (!is_weight_matrix(matrix)) continue;
      ++count;
      const std::string series = series_of_key(matrix.entry->stored_key());
      Group& of_series = series_[series];
      Group& of_layer = layers_[layer_of(series)];
      if (of_series.members == 0) ++of_layer.members;
      ++of_series.members;
      if (!matrix.has_values) continue;
      of_series.has_values = of_layer.has_values = has_values_ = true;
      has_module_weights_ = has_module_weights_ || is_module_weight(*matrix.entry);
    }
    constexpr int64_t kLeastMatricesOfModel = 4;
    is_model_ = count >= kLeastMatricesOfModel;
  }

  [[nodiscard]] bool is_suspect(const Entry& entry, MatrixKind kind) const {
    const std::string series = series_of_key(entry.stored_key());
    const Group& likes = series_.at(series);
    if (kind.starts_at_zero) {
      // An adapter stays at zero in a layer or an expert that the job does not use.
      return likes.has_values && !kind.is_adapter;
    }
    if (!has_values_) return is_model_;
    if (likes.has_values) return true;
    if (likes.members > 1) {
      // A layer whose matrices all started at zero would never get a gradient.
      const Group& layer = layers_.at(layer_of(series));
      return layer.members > 1 && !layer.has_values;
    }
    // Beside the weights of modules, a lone tensor of another name is a buffer or a learned offset.
    return is_module_weight(entry) || !has_module_weights_;
  }

 private:
  struct Group {
    int64_t members = 0;
    bool has_values = false;
  };

  static bool is_module_weight(const Entry& entry) {
    return entry.stored_key().ends_with(".weight");
  }
  /// The series up to its last number, such as "layers.#".
  static std::string layer_of(const std::string& series) {
    return series.substr(0, series.rfind('#') + 1);
  }

  std::unordered_map<std::string, Group> series_;  ///< Its members are matrices.
  std::unordered_map<std::string, Group> layers_;  ///< Its members are series.
  bool has_values_ = false;
  bool has_module_weights_ = false;
  bool is_model_ = false;
};

/// The first row past all chunks that have values.
int64_t end_of_values(const MatrixZeros& matrix) {
  const BoxList& boxes = matrix.entry->boxes();
  int64_t end = 0;
  for (uint32_t chunk = 0; chunk < boxes.size(); ++chunk) {
    if (!boxes[chunk].empty() && !std::ranges::binary_search(matrix.zero_chunks, chunk)) {
      end = std::max(end, boxes[chunk].end(0));
    }
  }
  return end;
}

/// The zero chunks of a weight that has values in others, but for those that a sound job has.
std::vector<uint32_t> find_suspect_chunks(const MatrixZeros& matrix, MatrixKind kind) {
  const Entry& entry = *matrix.entry;
  if (kind.fills_gradually) return {};
  const int64_t padding = kind.is_vocabulary ? end_of_values(matrix) : entry.shape[0];
  std::vector<uint32_t> chunks = matrix.zero_chunks;
  std::erase_if(chunks, [&](uint32_t chunk) {
    const BoxView box = entry.boxes()[chunk];
    // A flat array's cut may leave a rank a scrap of a row, and one token's row may well be zero.
    const int64_t elements = volume(box.sizes());
    const bool is_scrap = box.size(0) == 1 && (kind.is_vocabulary || elements < entry.shape.back());
    return is_scrap || box.begin(0) >= padding;
  });
  return chunks;
}

/// The ranks that have only zeros for an optimizer's state, where other ranks have values for the
/// same parameters. Zeros that are less thorough are those of unused rows or experts.
std::set<int> find_ranks_without_state(std::span<const MatrixZeros> matrices, MatrixKinds& kinds) {
  // One parameter with two moments is not enough to tell.
  constexpr size_t kLeastTensors = 3;
  std::map<int, std::set<const Entry*>> zero_tensors;
  for (const MatrixZeros& matrix : matrices) {
    const Entry& entry = *matrix.entry;
    if (is_weight_matrix(matrix) || !matrix.has_values || matrix.zero_chunks.empty() ||
        entry.shape.size() != 2 || kinds.of(entry).is_vocabulary) {
      continue;
    }
    for (const uint32_t chunk : matrix.zero_chunks) {
      zero_tensors[entry.chunks()[chunk].rank].insert(&entry);
    }
  }
  std::set<int> ranks;
  for (const auto& [rank, tensors] : zero_tensors) {
    if (tensors.size() >= kLeastTensors) ranks.insert(rank);
  }
  for (const MatrixZeros& matrix : matrices) {
    const Entry& entry = *matrix.entry;
    if (ranks.empty() || is_weight_matrix(matrix)) continue;
    for (uint32_t chunk = 0; chunk < entry.chunks().size(); ++chunk) {
      if (!entry.boxes()[chunk].empty() && !std::ranges::binary_search(matrix.zero_chunks, chunk)) {
        ranks.erase(entry.chunks()[chunk].rank);
      }
    }
  }
  return ranks;
}

std::vector<SuspectZeros> find_suspect_zeros(std::span<const MatrixZeros> matrices) {
  MatrixKinds kinds;
  const std::set<int> ranks_without_state = find_ranks_without_state(matrices, kinds);
  std::optional<ZeroWeightJudge> judge;
  std::vector<SuspectZeros> suspects;
  for (const MatrixZeros& matrix : matrices) {
    if (matrix.zero_chunks.empty() && matrix.lost_ranges.empty()) continue;
    const MatrixKind kind = kinds.of(*matrix.entry);
    const bool has_unused_rows =
        !is_weight_matrix(matrix) || kind.is_vocabulary || kind.fills_gradually;
    for (const auto& [chunk, range] : matrix.lost_ranges) {
      if (!range.may_be_unused_rows || !has_unused_rows) {
        suspects.push_back({&matrix, chunk, range.in_file});
      }
    }
    if (matrix.zero_chunks.empty()) continue;
    std::vector<uint32_t> chunks;
    if (!is_weight_matrix(matrix)) {
      std::ranges::copy_if(matrix.zero_chunks, std::back_inserter(chunks), [&](uint32_t chunk) {
        return matrix.has_values &&
               ranks_without_state.contains(matrix.entry->chunks()[chunk].rank);
      });
    } else if (matrix.has_values) {
      chunks = find_suspect_chunks(matrix, kind);
    } else {
      if (!judge) judge.emplace(matrices);
      if (judge->is_suspect(*matrix.entry, kind)) chunks = matrix.zero_chunks;
    }
    for (const uint32_t chunk : chunks) suspects.push_back({&matrix, chunk});
  }
  return suspects;
}

/// The finding for one chunk. Its message leaves out the key.
Finding zeros_finding(const SuspectZeros& zeros) {
  const Entry& entry = zeros.entry();
  Finding finding = make_finding(Code::zeros, {.key = entry.key, .bytes = zeros.in_file});
  if (zeros.in_file) {
    finding.message =
        fmt::format("bytes {} to {} of its file are zeros, as lost pages or a copy cut short leave",
                    zeros.in_file->offset, zeros.in_file->offset + zeros.in_file->length);
  } else if (zeros.matrix->has_values) {
    finding.region = entry.boxes()[zeros.chunk].copy();
    finding.message = fmt::format("chunk {} of rank {} is all zeros, while others have values",
                                  format_box(*finding.region), entry.chunks()[zeros.chunk].rank);
  } else {
    finding.message = "it is all zeros";
  }
  return finding;
}

}  // namespace

void warn_of_zeros(const StateDict& state_dict, std::span<const MatrixZeros> matrices,
                   Findings& findings) {
  const std::vector<SuspectZeros> suspects = find_suspect_zeros(matrices);
  if (suspects.empty()) return;
  // A range of a file says most about the cause.
  const auto with_range = std::ranges::find_if(
      suspects, [](const SuspectZeros& zeros) { return zeros.in_file.has_value(); });
  const SuspectZeros& first = with_range != suspects.end() ? *with_range : suspects[0];
  const auto file_of = [&](const SuspectZeros& zeros) -> std::optional<std::string> {
    const Chunk& chunk = zeros.entry().chunks()[zeros.chunk];
    if (state_dict.computed(chunk.record) != nullptr) return std::nullopt;
    return state_dict.file_of(chunk).name;
  };
  Finding finding = zeros_finding(first);
  finding.file = file_of(first);

  std::vector<std::string> keys;
  std::set<std::string> files;
  for (const SuspectZeros& zeros : suspects) {
    const std::string& key = zeros.entry().key;
    if (zeros.matrix != first.matrix && (keys.empty() || keys.back() != key)) keys.push_back(key);
    if (std::optional<std::string> file = file_of(zeros)) files.insert(std::move(*file));
  }
  if (!keys.empty()) {
    finding.message += fmt::format("; zeros also stand in for values in {}: {}",
                                   count_of(std::ssize(keys), "more key"), summarize_keys(keys));
  }
  if (files.size() > 1) {
    finding.message += "; they lie in " + summarize_keys(std::vector(files.begin(), files.end()));
  }
  findings.add(std::move(finding));
}

}  // namespace shardkit
