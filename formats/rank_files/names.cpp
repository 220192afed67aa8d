#include "formats/rank_files/names.hpp"

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::rank_files {

std::string FileName::spelled() const {
  return fmt::format("{}_world_size_{}_rank_{}.pt", kind, world_size, rank);
}

std::optional<FileName> parse_name(const std::string& name) {
  for (const std::string_view kind : kFileKinds) {
    const std::vector<int64_t> numbers =
        match_numbers(fmt::format("{}_world_size_#_rank_#.pt", kind), name);
    if (numbers.empty()) continue;
    const int64_t world_size = numbers[0];
    const int64_t rank = numbers[1];
    if (rank < world_size && world_size <= limits::kRanks) {
      return FileName{kind, static_cast<int>(world_size), static_cast<int>(rank)};
    }
  }
  return std::nullopt;
}

}  // namespace shardkit::rank_files
