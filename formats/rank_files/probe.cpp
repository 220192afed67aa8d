#include "formats/rank_files/probe.hpp"

#include "formats/pickle/fingerprint.hpp"
#include "formats/rank_files/flat_state.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/remote.hpp"
#include "formats/torch_save/sharded.hpp"

namespace shardkit::rank_files {
namespace {

std::string digest_of_values(torch_save::Archive& archive) {
  bool has_crcs = true;
  const std::string digest = pickle::fingerprint(archive.root(), [&](pickle::Value id) {
    const Checksummed data = archive.storage(torch_save::parse_storage(id));
    if (data.crc == 0 && data.bytes.length > 0) has_crcs = false;
    return fmt::format("{} {}", data.bytes.length, data.crc);
  });
  return has_crcs ? digest : "";
}

}  // namespace

bool may_hold_shards(const Store& store, const std::string& path) {
  constexpr int64_t kHeadBytes = 16 * kKiB;
  constexpr size_t kZipMethodOffset = 8;
  std::string head;
  try {
    head = store.glance(path, kHeadBytes).value_or("");
  } catch (const Error&) {
    return false;
  }
  const bool is_zip = head.starts_with(zip::kMagic) && head.size() > kZipMethodOffset;
  if (!is_zip && (head.size() < zip::kMagic.size() || !torch_save::is_pre_zip(head))) return false;
  if (head.find("DTensor") != std::string::npos ||
      head.find("ShardedTensor") != std::string::npos) {
    return true;
  }
  // The pickle is a zip's first member. If the next one has begun, all of it has been seen.
  return is_zip && (head[kZipMethodOffset] != 0 || head.find(zip::kMagic, 1) == std::string::npos);
}

std::optional<Probe> probe_file(const Folder& folder, const std::string& name) {
  try {
    torch_save::fetch_indexes_ahead(folder, name);
    const std::shared_ptr<const Readable> content = folder.open(name);
    if (!content) return std::nullopt;
    torch_save::Archive archive(content);
    const std::vector<torch_save::Leaf> leaves =
        torch_save::flatten(archive.root(), {}, archive.budget());
    Probe probe{.saver = find_saver(leaves),
                .has_flat_state = !find_flat_state(leaves, /*is_an_optimizer=*/false).empty()};
    for (const torch_save::Leaf& leaf : leaves) {
      if (leaf.siblings == nullptr) continue;
      probe.keys[join_path(leaf.path)] = torch_save::as_foreign_tensor(leaf.value).has_value();
    }
    if (!probe.saver) probe.digest = digest_of_values(archive);
    return probe;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace shardkit::rank_files
