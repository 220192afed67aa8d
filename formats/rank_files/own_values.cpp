#include "formats/rank_files/own_values.hpp"

#include <algorithm>
#include <array>

#include "formats/pickle/fingerprint.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

/// The mark is not the word "rank", since the checks would then take these keys for a per-rank
/// series that lacks rank 0.
constexpr std::string_view kOwnValueMark = "@";

/// Ranks that disagree on such a value are probably from different saves.
bool tells_progress(const NestingPath& path) {
  if (std::ranges::count(path, PathStep("param_groups")) > 0) return true;
  const std::string name = lower_case(path.back().text());
  return std::ranges::any_of(std::array{"step", "steps", "epoch", "iter", "iteration"},
                             [&](std::string_view word) { return name.ends_with(word); });
}

/// Any other tensor may be a weight, or a shard of one, which must not be dealt to other ranks.
bool is_like_random_state(const torch_save::PlainTensor& tensor) {
  constexpr int64_t kMostElements = 8192;
  return !is_floating(tensor.dtype) && !tensor.quantization && tensor.shape.size() <= 1 &&
         volume(tensor.shape) <= kMostElements;
}

bool may_be_own_value(const torch_save::Leaf& leaf) {
  if (leaf.siblings == nullptr || tells_progress(leaf.path)) return false;
  if (torch_save::as_foreign_tensor(leaf.value)) return false;
  const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(leaf.value);
  return !tensor || is_like_random_state(*tensor);
}

}  // namespace

NestingPath path_of_own_value(const NestingPath& path, int rank) {
  NestingPath own{fmt::format("{}{}", kOwnValueMark, rank)};
  own.insert(own.end(), path.begin(), path.end());
  return own;
}

std::optional<std::string> plain_key_of_own_value(const std::string& key) {
  if (!key.starts_with(kOwnValueMark)) return std::nullopt;
  const size_t end = key.find_first_not_of("0123456789", kOwnValueMark.size());
  if (end == kOwnValueMark.size() || end == std::string::npos || key[end] != '.') {
    return std::nullopt;
  }
  return key.substr(end + 1);
}

NestingPath OwnValueFinder::path_for(torch_save::Archive& archive, const torch_save::Leaf& leaf,
                                     int rank) {
  if (!may_be_own_value(leaf)) return leaf.path;
  // Storages without CRCs look alike here. They count as copies, whose bytes are compared later.
  const std::string digest = pickle::fingerprint(leaf.value, [&](pickle::Value id) {
    const Checksummed data = archive.storage(torch_save::parse_storage(id));
    return fmt::format("{} {}", data.bytes.length, data.crc);
  });
  const std::string& first = first_digests_.try_emplace(join_path(leaf.path), digest).first->second;
  return digest == first ? leaf.path : path_of_own_value(leaf.path, rank);
}

}  // namespace shardkit::rank_files
