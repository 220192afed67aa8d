#include "formats/torch_save/remote.hpp"

#include <algorithm>
#include <set>

#include "formats/torch_save/zip_layout.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/name.hpp"
#include "lib/io/index_cache.hpp"
#include "lib/io/read_ahead.hpp"

namespace shardkit::torch_save {
namespace {

bool is_storage(const zip::Member& member) { return member.name.starts_with("data/"); }

/// PyTorch writes its members end to end, and starts their data at a multiple of 64. After the data
/// comes nothing, a descriptor or a wider zip64 one, of which at most one fits that alignment.
std::optional<int64_t> deduce_data_offset(const zip::Member& member, int64_t next_offset) {
  constexpr int64_t kAlignment = 64;
  constexpr int64_t kWideDescriptorBytes = 24;
  for (const int64_t after : {int64_t{0}, zip::kDescriptorBytes, kWideDescriptorBytes}) {
    const int64_t offset = next_offset - after - member.stored_size;
    if (offset % kAlignment == 0 && offset > member.header_offset + zip::kLocalBytes) return offset;
  }
  return std::nullopt;
}

/// Deduces the offset of every storage, or returns none if any of them does not fit PyTorch's
/// layout.
zip::DataOffsets deduce_data_offsets(const zip::Reader& zip) {
  std::set<int64_t> starts{zip.directory_offset()};
  for (const zip::Member& member : zip.members()) starts.insert(member.header_offset);
  zip::DataOffsets offsets;
  for (const zip::Member& member : zip.members()) {
    if (!is_storage(member)) continue;
    const auto next = starts.upper_bound(member.header_offset);
    // Without a CRC, the header is the only proof that the bytes there are still the storage's.
    const bool is_unchecked = member.crc == 0 && member.size > 0;
    if (member.is_deflated || is_unchecked || next == starts.end()) return {};
    const std::optional<int64_t> offset = deduce_data_offset(member, *next);
    if (!offset) return {};
    offsets[member.header_offset] = *offset;
  }
  return offsets;
}

/// Gives each of `offsets` the value that its local header tells.
zip::DataOffsets read_data_offsets(const Readable& file, zip::DataOffsets offsets) {
  // Small storages lie so close together that their headers share requests.
  constexpr int64_t kRoomBytes = 16 * kMiB;
  const RequestPolicy policy = file.requests();
  ReadAhead ahead;
  for (const auto& [header, data] : offsets) {
    if (range_within({header, zip::kLocalBytes}, file.size())) {
      ahead.want(file, {header, zip::kLocalBytes});
    }
  }
  Buffer room;
  ahead.fetch(room.get(kRoomBytes + zip::kLocalBytes * std::ssize(offsets)),
              policy.least_bytes / 16, policy);
  for (auto& [header, data] : offsets) {
    const char* const bytes = ahead.find(file, {header, zip::kLocalBytes});
    data = bytes != nullptr ? zip::data_offset_after({bytes, zip::kLocalBytes}, header) : -1;
  }
  return offsets;
}

/// The first storage's header lies beside the pickle and was fetched with it, so this check is
/// cheap.
bool first_header_agrees(const Readable& file, const zip::DataOffsets& deduced) {
  const zip::DataOffsets first{*deduced.begin()};
  return read_data_offsets(*file.index_view(), first) == first;
}

/// The bytes of a zip's directory and pickle; nothing for any other file. In a slow store they are
/// in the cache afterwards.
std::optional<int64_t> fetch_index(const Readable& file) {
  const std::shared_ptr<const Readable> view = file.index_view();
  try {
    zip::Reader zip;
    zip.open(view ? *view : file);
    const zip::Member& pickle = zip.get("data.pkl");
    if (view) static_cast<void>(zip.read(pickle));
    return pickle.size + file.size() - zip.directory_offset();
  } catch (const Fault&) {
    return std::nullopt;
  } catch (const zip::UnsupportedMethod&) {
    return std::nullopt;
  }
}

/// Fetches the indexes of a file in a slow store and of the next files of its series, since a job
/// that opens one by itself is likely to open those next.
void fetch_indexes_ahead(const Folder& folder, const std::string& name) {
  const std::shared_ptr<const Readable> first = folder.has_file(name) ? folder.open(name) : nullptr;
  if (!first || !first->is_unfetched()) return;
  std::vector<std::string> names;
  for (const FileInfo& other : folder.listing()) {
    if (!other.is_folder && !natural_less(other.name, name) &&
        Name(other.name).series() == Name(name).series()) {
      names.push_back(other.name);
    }
  }
  std::ranges::sort(names, natural_less);
  if (names.size() < 2) return;
  // Indexes that pushed each other out of the cache would be fetched again for every file.
  constexpr int64_t kBesideIndexBytes = 256 * kKiB;
  const int64_t index_bytes = fetch_index(*first).value_or(0) + kBesideIndexBytes;
  const RequestPolicy policy = folder.requests();
  const int64_t count = std::min(
      {std::ssize(names), int64_t{policy.in_flight}, IndexCache::kMostBytes / 2 / index_bytes});
  policy.for_each(count, [&](size_t i) { fetch_index(*folder.open_existing(names[i])); });
}

}  // namespace

zip::DataOffsets locate_storages_at_once(zip::Reader& zip, const Readable& file) {
  zip::DataOffsets offsets = deduce_data_offsets(zip);
  if (!offsets.empty() && first_header_agrees(file, offsets)) {
    zip.set_data_offsets(offsets);
    return offsets;
  }
  for (const zip::Member& member : zip.members()) {
    if (is_storage(member)) offsets[member.header_offset] = 0;
  }
  zip.set_data_offsets(read_data_offsets(file, std::move(offsets)));
  return {};
}

void check_data_offsets(const Readable& file, const zip::DataOffsets& deduced) {
  for (const auto& [header, data] : read_data_offsets(file, deduced)) {
    if (data != deduced.at(header)) throw_damage("the zip header at byte {} is garbled", header);
  }
}

int prepare_to_open(const Folder& folder, const std::string& first, size_t count, int threads) {
  const int wanted = std::max(threads, folder.requests().streams);
  if (count == 1) fetch_indexes_ahead(folder, first);
  if (count == 1 || wanted == 1) return 1;
  // Decoding makes a pickle about so much larger, and the first file stands for the others.
  constexpr int64_t kDecodedFactor = 16;
  constexpr int64_t kUnknownIndexBytes = 8 * kMiB;
  const std::shared_ptr<const Readable> file = is_safe_path(first) ? folder.open(first) : nullptr;
  const int64_t index_bytes =
      (file ? fetch_index(*file) : std::nullopt).value_or(kUnknownIndexBytes);
  return static_cast<int>(
      std::clamp<int64_t>(default_memory_bytes() / kDecodedFactor / index_bytes, 1, wanted));
}

}  // namespace shardkit::torch_save
