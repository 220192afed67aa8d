#include "formats/dcp/file_table.hpp"

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::dcp {

std::optional<int> rank_of_data_file(std::string_view name) {
  const std::vector<int64_t> numbers = match_numbers("__#_#.distcp", name);
  if (numbers.empty() || numbers[0] >= limits::kRanks) return std::nullopt;
  return static_cast<int>(numbers[0]);
}

FileTable::File FileTable::find(std::string_view name) {
  auto found = by_name_.find(name);
  if (found == by_name_.end()) {
    const std::string& kept = names_.emplace_back(name);
    const uint32_t number = builder_.add_file(
        {.name = kept,
         .content = is_safe_path(kept) ? builder_.origin().folder.open(kept) : nullptr});
    // Files with other names count as a rank each.
    const int rank = rank_of_data_file(name_of(kept))
                         .value_or(static_cast<int>(by_name_.size() % limits::kRanks));
    found = by_name_.emplace(kept, File{number, rank}).first;
  }

  return found->second;
}

}  // namespace shardkit::dcp
