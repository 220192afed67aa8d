#include "formats/torch_save/zip_reader.hpp"

#include <algorithm>
#include <array>

#include "formats/torch_save/zip_layout.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::zip {
namespace {

using std::uint16_t;

/// How much of each end of a zip is read when it is opened.
constexpr int64_t kEdgeBytes = 1024;
/// Up to this many members are left unsorted, and searched one by one.
constexpr size_t kFewMembers = 16;

constexpr const char* kSeveralDisks = "the end of its zip says that it spans several disks";

template <class T>
T load_field(const char* record, Field<T> field) {
  return load<T>(record + field.offset_bytes);
}

std::string_view without_folder(std::string_view name) { return name.substr(name.find('/') + 1); }

/// Replaces those of a central entry's fields that say kSeeZip64, in the format's order.
void apply_zip64(std::string_view extra, std::initializer_list<int64_t*> fields) {
  ByteReader blocks(extra, "a zip entry");
  while (std::ssize(blocks.rest()) >= kExtraHeaderBytes) {
    const auto id = blocks.take<uint16_t>();
    const auto length = blocks.take<uint16_t>();
    ByteReader block(blocks.take(length), "a zip64 field");
    if (id != kZip64Extra) continue;
    for (int64_t* field : fields) {
      if (*field == kSeeZip64) *field = block.take<int64_t>();
    }
  }
}

void require_known_method(uint16_t method) {
  if (method == kStored || method == kDeflated) return;
  // These are deflate64, bzip2, LZMA, zstd and xz.
  constexpr std::array<uint16_t, 5> kOtherMethods = {9, 12, 14, 93, 95};
  if (std::find(kOtherMethods.begin(), kOtherMethods.end(), method) != kOtherMethods.end()) {
    throw UnsupportedMethod(fmt::format(
        "a zip with compression method {} is not supported, nor does PyTorch load it; zip it again "
        "with deflate or no compression",
        method));
  }
  throw_damage("a zip member has the unknown method {}", method);
}

/// Why PyTorch cannot read the member that a central `entry` describes; null if it can. `folder` is
/// that of the first member, with its slash.
const char* why_unreadable(const char* entry, std::string_view name, std::string_view folder,
                           uint32_t disk) {
  if (folder.empty() || !name.starts_with(folder)) {
    return "is not in the one folder that all members must share";
  }
  // PyTorch looks a member up by a string that ends at the first zero byte.
  if (folder.find('\0') != std::string_view::npos) return "has a zero byte in its folder's name";
  const std::string_view inner = name.substr(folder.size());
  const bool is_ascii = std::ranges::all_of(inner, [](unsigned char byte) { return byte < 0x80; });
  if (!is_ascii && !is_utf8(inner)) return "has a name that is not UTF-8";
  if ((load_field(entry, central_entry::kFlags) & kUnreadableFlags) != 0) {
    return "is marked as encrypted or as a patch";
  }
  // Some programs count disks from 1.
  const uint16_t its_disk = load_field(entry, central_entry::kDisk);
  if (its_disk != disk && its_disk != 1) return "is said to lie on another disk";
  // PyTorch reads nothing of such a member, and goes on with whatever its memory held.
  const bool is_marked = (load_field(entry, central_entry::kAttributes) & kFolderAttribute) != 0;
  return is_marked && !name.ends_with('/') ? "is marked as a folder" : nullptr;
}

bool sizes_agree(const Member& member) {
  if (!member.is_deflated) return member.size == member.stored_size;
  // Deflate cannot shrink anything by more than this factor.
  constexpr int64_t kBestRatio = 1032;
  return member.size >= 0 && member.size / kBestRatio <= member.stored_size;
}

/// All the plain bytes of a deflated member, whose data is `stored`.
std::string inflate_whole(const Member& member, std::string_view stored) {
  // A small file must not be able to ask for gigabytes of memory.
  constexpr int64_t kAlwaysAllowedBytes = 256 * kMiB;
  constexpr int64_t kLargestRatio = 64;
  const int64_t limit =
      std::clamp(kLargestRatio * member.stored_size, kAlwaysAllowedBytes, limits::kIndexBytes);
  if (member.size > limit) {
    throw_damage(Code::limit, "its {} inflates past the limit of {}", printable(member.name),
                 format_bytes(limit));
  }
  return inflated(std::make_shared<Slice>(stored), {0, member.stored_size}, member.size)
      ->read({0, member.size});
}

/// The length of the member's data that `rest` starts with. The data ends at the first descriptor
/// whose size field equals its own position in `rest`.
std::optional<uint32_t> find_descriptor(std::string_view rest) {
  for (uint32_t at = 0; at + kDescriptorBytes <= std::ssize(rest); ++at) {
    if (load_field(&rest[at], kSignature) == kDescriptorSignature &&
        load_field(&rest[at], data_descriptor::kSize) == at) {
      return at;
    }
  }
  return std::nullopt;
}

}  // namespace

int64_t data_offset_after(std::string_view header, int64_t offset) {
  if (load_field(header.data(), kSignature) != kLocalSignature) return -1;
  return offset + kLocalBytes + load_field(header.data(), local_header::kNameBytes) +
         load_field(header.data(), local_header::kExtraBytes);
}

void Reader::open(const Readable& bytes) {
  bytes_ = &bytes;
  head_.clear();
  tail_.clear();
  data_offsets_.clear();
  why_unloadable_.clear();
  if (bytes.memory() == nullptr) {
    head_ = read_head(bytes, bytes.size() <= 2 * kEdgeBytes ? bytes.size() : kEdgeBytes);
    if (std::ssize(head_) < bytes.size()) {
      tail_ = bytes.read({bytes.size() - kEdgeBytes, kEdgeBytes});
    }
  }
  const std::string_view start = view({0, std::min(bytes.size(), kLocalBytes)}, spare_);
  if (start.size() < sizeof kLocalSignature ||
      load_field(start.data(), kSignature) != kLocalSignature) {
    const bool zeros = !start.empty() && start.find_first_not_of('\0') == std::string_view::npos;
    throw_damage("it is no torch.save record: it starts with {}",
                 zeros ? "zeros" : quote(start.substr(0, 8)));
  }
  read_directory(find_directory());
}

void Reader::require_loadable() const {
  if (!why_unloadable_.empty()) throw_damage("{}", why_unloadable_);
}

void Reader::note_unloadable(std::string_view name, const char* reason) {
  if (!why_unloadable_.empty()) return;
  why_unloadable_ = fmt::format("its zip member {} {}", quote(shorten(name, 80)), reason);
}

std::string_view Reader::view(ByteRange range, std::string& spare) const {
  bytes_->require_within(range);
  if (const char* all = bytes_->memory()) {
    return {all + range.offset, static_cast<size_t>(range.length)};
  }
  if (range_within(range, std::ssize(head_))) {
    return std::string_view(head_).substr(range.offset, range.length);
  }
  const int64_t in_tail = range.offset - (bytes_->size() - std::ssize(tail_));
  if (in_tail >= 0) return std::string_view(tail_).substr(in_tail, range.length);
  if (range.length > limits::kIndexBytes) {
    throw_damage(Code::limit, "a zip member is past the limit of 4 GiB");
  }
  spare = bytes_->read(range);
  return spare;
}

int64_t Reader::find_end_record() {
  const int64_t latest = bytes_->size() - kEndBytes;
  if (latest < 0) throw CutShort();
  if (load_field(view({latest, kEndBytes}, spare_).data(), kSignature) == kEndSignature) {
    return latest;
  }
  constexpr int64_t kLongestComment = 0xffff;
  const int64_t earliest = std::max<int64_t>(0, latest - kLongestComment);
  const std::string_view tail = view({earliest, bytes_->size() - earliest}, spare_);
  for (int64_t offset = latest; offset >= earliest; --offset) {
    const char* end = &tail[offset - earliest];
    if (load_field(end, kSignature) == kEndSignature &&
        load_field(end, end_record::kCommentBytes) == latest - offset) {
      return offset;
    }
  }
  throw CutShort();
}

Reader::Directory Reader::find_directory() {
  const int64_t end_offset = find_end_record();
  const char* end = view({end_offset, kEndBytes}, spare_).data();
  const Directory plain{.bytes = {load_field(end, end_record::kDirectoryOffset),
                                  load_field(end, end_record::kDirectoryBytes)},
                        .count = load_field(end, end_record::kMemberCount),
                        .count_on_disk = load_field(end, end_record::kMembersOnDisk),
                        .disk = load_field(end, end_record::kDisk),
                        .first_disk = load_field(end, end_record::kDirectoryDisk)};
  if (end_offset < kLocatorBytes + kEnd64Bytes) return plain;
  const char* locator = view({end_offset - kLocatorBytes, kLocatorBytes}, spare_).data();
  if (load_field(locator, kSignature) != kLocatorSignature) return plain;
  if (load_field(locator, end64_locator::kDiskCount) != 1) why_unloadable_ = kSeveralDisks;
  const int64_t end64_offset = load_field(locator, end64_locator::kEnd64Offset);
  const char* end64 = view({end64_offset, kEnd64Bytes}, spare_).data();
  if (load_field(end64, kSignature) != kEnd64Signature) {
    throw_damage("its zip64 end record is not where it should be");
  }
  if (load_field(end64, end64_record::kLength) < end64_record::kLeastLength) {
    throw_damage("its zip64 end record is garbled");
  }
  return {.bytes = {load_field(end64, end64_record::kDirectoryOffset),
                    load_field(end64, end64_record::kDirectoryBytes)},
          .count = load_field(end64, end64_record::kMemberCount),
          .count_on_disk = load_field(end64, end64_record::kMembersOnDisk),
          .disk = load_field(end64, end64_record::kDisk),
          .first_disk = load_field(end64, end64_record::kDirectoryDisk)};
}

void Reader::check_method(const Member& member, uint16_t method) {
  // Deflate hardly ever keeps the size, so this spares nearly all members a read of their header.
  if (method == kStored || (method == kDeflated && member.size != member.stored_size)) return;
  const char* header = view({member.header_offset, kLocalBytes}, spare_).data();
  if (load_field(header, local_header::kMethod) != method) {
    throw_damage("its zip gives {} two compression methods", quote(member.name));
  }
  require_known_method(method);
}

void Reader::read_directory(const Directory& directory) {
  if (directory.count != directory.count_on_disk || directory.disk != directory.first_disk ||
      directory.disk > 1) {
    why_unloadable_ = kSeveralDisks;
  }
  directory_offset_ = directory.bytes.offset;
  members_.clear();
  ByteReader reader(view(directory.bytes, directory_), "its zip directory");
  std::string_view folder;
  for (int64_t i = 0; i < directory.count; ++i) {
    const char* entry = reader.take(kCentralBytes).data();
    if (load_field(entry, kSignature) != kCentralSignature) {
      throw_damage("its zip directory is garbled");
    }
    const uint16_t method = load_field(entry, central_entry::kMethod);
    const std::string_view name = reader.take(load_field(entry, central_entry::kNameBytes));
    const std::string_view extra = reader.take(load_field(entry, central_entry::kExtraBytes));
    Member member{.name = without_folder(name),
                  .header_offset = load_field(entry, central_entry::kHeaderOffset),
                  .size = load_field(entry, central_entry::kSize),
                  .crc = load_field(entry, central_entry::kCrc),
                  .stored_size = load_field(entry, central_entry::kStoredSize),
                  .is_deflated = method == kDeflated};
    apply_zip64(extra, {&member.size, &member.stored_size, &member.header_offset});
    reader.take(load_field(entry, central_entry::kCommentBytes));
    if (!range_within({member.header_offset, kLocalBytes}, directory_offset_)) {
      throw_damage("its zip directory places {} outside the zip", quote(member.name));
    }
    check_method(member, method);
    if (!sizes_agree(member)) {
      throw_damage("its zip directory gives {} two sizes", quote(member.name));
    }
    if (i == 0) folder = name.substr(0, name.find('/') + 1);
    if (const char* reason = why_unreadable(entry, name, folder, directory.disk)) {
      note_unloadable(name, reason);
    }
    if (!name.ends_with('/')) members_.push_back(member);
  }
  if (members_.empty()) throw_damage("its zip directory lists no files");
  // The members together must fit before the directory. Otherwise many could overlap, and a small
  // zip could make its reader go over the same bytes again and again.
  int64_t room = directory_offset_;
  for (const Member& member : members_) {
    if (member.stored_size < 0 || member.stored_size > room) {
      throw_damage("its zip members are larger than it is");
    }
    room -= member.stored_size;
  }
  if (members_.size() > kFewMembers) {
    std::stable_sort(members_.begin(), members_.end(),
                     [](const Member& a, const Member& b) { return a.name < b.name; });
  }
}

const Member* Reader::find(std::string_view name) const {
  const auto found =
      members_.size() > kFewMembers
          ? std::partition_point(members_.begin(), members_.end(),
                                 [&](const Member& member) { return member.name < name; })
          : std::find_if(members_.begin(), members_.end(),
                         [&](const Member& member) { return member.name == name; });
  return found != members_.end() && found->name == name ? &*found : nullptr;
}

const Member& Reader::get(std::string_view name) const {
  const Member* member = find(name);
  if (member == nullptr) throw_damage("its zip has no {}", quote(shorten(name, 80)));
  return *member;
}

Checksummed Reader::locate(const Member& member) {
  const auto known = data_offsets_.find(member.header_offset);
  const ByteRange data{known != data_offsets_.end()
                           ? known->second
                           : data_offset_after(view({member.header_offset, kLocalBytes}, spare_),
                                               member.header_offset),
                       member.stored_size};
  if (!range_within(data, directory_offset_)) {
    throw_damage("the zip header of {} is garbled", quote(member.name));
  }
  return {data, member.crc};
}

std::string_view Reader::read(const Member& member) {
  std::string_view data = view(locate(member).bytes, spare_);
  if (member.is_deflated) {
    spare_ = inflate_whole(member, data);
    data = spare_;
  }
  // torch.save can be told to compute no CRCs, and then writes 0.
  if (member.crc != 0 && crc_of(data) != member.crc) {
    throw_damage("its {} fails its CRC", printable(member.name));
  }
  return data;
}

std::vector<LeadingMember> leading_members(std::string_view head) {
  std::vector<LeadingMember> members;
  size_t at = 0;
  while (at + kLocalBytes <= head.size() && load_field(&head[at], kSignature) == kLocalSignature) {
    const char* header = &head[at];
    const size_t name_bytes = load_field(header, local_header::kNameBytes);
    const size_t data_offset =
        at + kLocalBytes + name_bytes + load_field(header, local_header::kExtraBytes);
    if (data_offset > head.size() || load_field(header, local_header::kMethod) != kStored) break;
    LeadingMember& member = members.emplace_back();
    member.name = without_folder(head.substr(at + kLocalBytes, name_bytes));
    member.data_offset = static_cast<int64_t>(data_offset);

    const std::string_view rest = head.substr(data_offset);
    const bool has_descriptor = (load_field(header, local_header::kFlags) & kHasDescriptor) != 0;
    const std::optional<uint32_t> size =
        has_descriptor ? find_descriptor(rest) : load_field(header, local_header::kSize);
    if (!size || *size > rest.size()) break;
    const uint32_t crc = has_descriptor ? load_field(&rest[*size], data_descriptor::kCrc)
                                        : load_field(header, local_header::kCrc);
    if (crc != 0 && crc != crc_of(rest.substr(0, *size))) break;
    member.data = rest.substr(0, *size);
    at = data_offset + *size + (has_descriptor ? kDescriptorBytes : 0);
  }
  return members;
}

}  // namespace shardkit::zip
