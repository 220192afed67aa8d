/// State that each rank keeps for itself, and whether a job with other ranks can go on from it.
///
/// The ranks' values are compared key by key. Equal values fit any job, and a random stream may
/// repeat or end. Whatever else differs is taken for a data position, which must do neither.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/io/readable.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

/// One value of one rank, as far as a comparison needs it.
struct OwnValue {
  enum class Form : std::uint8_t {
    other,
    none,          ///< None or null, which is as good as no value.
    random_state,  ///< It has the shape of a random generator's state.
    floats,        ///< A tensor of floats that has dims.
    buffer,        ///< A module's buffer, of which any rank's will do.
  };

  std::string digest;  ///< It is equal for equal values.
  Form form = Form::other;
  std::optional<int64_t> integer = {};
};

/// By key. A file that cannot be taken apart is one value, whose key is empty.
using OwnValues = std::map<std::string, OwnValue>;

/// The values in a JSON file, or in a file that some format decodes.
[[nodiscard]] OwnValues read_own_values(const std::shared_ptr<const Readable>& file);

/// The keys whose values are not the same on all ranks.
struct RankDifferences {
  std::vector<std::string> positions;
  /// Random streams, buffers, the ranks' own numbers, and notes such as a loss.
  std::vector<std::string> harmless;
  /// Whether any of the positions is a tensor of floats, as weights would be.
  bool has_floats = false;
};

/// Compares the ranks, and asks for the values of each once. `series` is the name of their
/// files, whose words count where a key's own say nothing. A single rank has nothing to differ
/// from, so only that name can show its values to be positions.
[[nodiscard]] RankDifferences compare_ranks(int rank_count, std::string_view series,
                                            const std::function<OwnValues(int rank)>& values_of);

/// Adds the loss `data-position` and the warning `per-rank-state`, each if it has keys. `outcome`
/// says what the output does with the ranks' state.
void report_rank_differences(const RankDifferences& differences, std::string_view outcome,
                             Findings& warnings);

/// Where rank 0's value has the plain key, rank R's is "@R.KEY" if it differs. Returns that path.
[[nodiscard]] NestingPath path_of_per_rank_value(const NestingPath& path, int rank);

/// The KEY of "@R.KEY"; nothing for any other key.
[[nodiscard]] std::optional<std::string> plain_key_of_per_rank_value(const std::string& key);

}  // namespace shardkit
