#include "formats/torch_save/zip_writer.hpp"

#include <algorithm>

#include "formats/torch_save/zip_layout.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::zip {
namespace {

using std::uint16_t;

constexpr std::string_view kFolder = "archive/";
constexpr int64_t kAlignment = 64;
constexpr uint16_t kPlainVersion = 20;
constexpr uint16_t kZip64Version = 45;
// PyTorch aligns a member's data with a block in the extra field, of this id and this filler.
constexpr std::string_view kPaddingId = "FB";
constexpr char kPaddingFiller = 'Z';

uint32_t clamp32(int64_t value) { return static_cast<uint32_t>(std::min(value, kSeeZip64)); }

/// The zip64 extra field for those of `values` that need it; empty if none does.
std::string zip64_extra(std::initializer_list<int64_t> values) {
  std::string fields;
  for (const int64_t value : values) {
    if (value >= kSeeZip64) append(fields, value);
  }
  if (fields.empty()) return fields;
  std::string extra;
  append(extra, kZip64Extra);
  append(extra, static_cast<uint16_t>(fields.size()));
  return extra + fields;
}

void append_zip64_end(std::string& out, int64_t count, ByteRange directory) {
  append(out, kEnd64Signature);
  append(out, end64_record::kLeastLength);
  append(out, kZip64Version);  // made by
  append(out, kZip64Version);  // needed to extract
  append<int64_t>(out, 0);     // disk numbers
  append(out, count);          // on this disk
  append(out, count);          // in all
  append(out, directory.length);
  append(out, directory.offset);
  append(out, kLocatorSignature);
  append<uint32_t>(out, 0);                          // disk number
  append(out, directory.offset + directory.length);  // where the zip64 end record starts
  append<uint32_t>(out, 1);                          // disks
}

}  // namespace

size_t Layout::add(std::string name, int64_t size, uint32_t crc) {
  const auto header_bytes = kLocalBytes + std::ssize(kFolder) + std::ssize(name) +
                            std::ssize(zip64_extra({size, size})) + kExtraHeaderBytes;
  // Only tensor data gains by being aligned.
  const int64_t data_offset =
      round_up(end_ + header_bytes, name.starts_with("data/") ? kAlignment : 1);
  members_.push_back({std::move(name), end_, data_offset, size, crc});
  end_ = data_offset + size;
  return members_.size() - 1;
}

std::string Layout::add_whole(std::string name, std::string_view data) {
  // Room for the small members that follow a pickle, which would else double its memory.
  constexpr size_t kSpareBytes = 128;
  const uint32_t crc = crc_of(data);
  const size_t member = add(std::move(name), std::ssize(data), crc);
  std::string bytes = header(member, crc);
  bytes.reserve(bytes.size() + data.size() + kSpareBytes);
  bytes += data;
  return bytes;
}

std::string Layout::add_preamble(std::string_view pickle) {
  std::string bytes = add_whole("data.pkl", pickle);
  bytes += add_whole("byteorder", "little");
  bytes += add_whole("version", "3\n");
  return bytes;
}

void Layout::append_shared_fields(std::string& out, const Placed& member, uint32_t crc,
                                  size_t extra_bytes) {
  constexpr uint32_t kStartOf1980 = 0x00210000;
  append(out,
         std::max(member.size, member.header_offset) >= kSeeZip64 ? kZip64Version : kPlainVersion);
  append(out, kUtf8Names);
  append(out, kStored);
  append(out, kStartOf1980);
  append(out, crc);
  append(out, clamp32(member.size));  // as stored
  append(out, clamp32(member.size));  // as extracted
  append(out, static_cast<uint16_t>(kFolder.size() + member.name.size()));
  append(out, static_cast<uint16_t>(extra_bytes));
}

std::string Layout::header(size_t member, uint32_t crc) const {
  const Placed& placed = members_[member];
  const size_t header_bytes = placed.data_offset - placed.header_offset;
  std::string out;
  out.reserve(header_bytes);
  append(out, kLocalSignature);
  append_shared_fields(out, placed, crc,
                       header_bytes - kLocalBytes - kFolder.size() - placed.name.size());
  out.append(kFolder).append(placed.name).append(zip64_extra({placed.size, placed.size}));
  out.append(kPaddingId);
  append(out, static_cast<uint16_t>(header_bytes - out.size() - sizeof(uint16_t)));
  out.resize(header_bytes, kPaddingFiller);
  return out;
}

std::string Layout::directory() const {
  constexpr int64_t kMostPlainCount = 0xffff;
  std::string out;
  for (const Placed& member : members_) {
    const std::string extra = zip64_extra({member.size, member.size, member.header_offset});
    append(out, kCentralSignature);
    append(out, kZip64Version);
    append_shared_fields(out, member, member.crc, extra.size());
    out.append(10, '\0');  // comment length, disk, attributes
    append(out, clamp32(member.header_offset));
    out.append(kFolder).append(member.name).append(extra);
  }
  const ByteRange directory{end_, std::ssize(out)};
  const int64_t count = std::ssize(members_);
  if (count >= kMostPlainCount || directory.offset + directory.length >= kSeeZip64) {
    append_zip64_end(out, count, directory);
  }
  append(out, kEndSignature);
  append<uint32_t>(out, 0);  // disk numbers
  append(out, static_cast<uint16_t>(std::min(count, kMostPlainCount)));
  append(out, static_cast<uint16_t>(std::min(count, kMostPlainCount)));
  append(out, clamp32(directory.length));
  append(out, clamp32(directory.offset));
  append<uint16_t>(out, 0);  // comment length
  return out;
}

std::string archive_of_pickle(std::string_view pickle) {
  Layout layout;
  const std::string members = layout.add_preamble(pickle);
  return members + layout.directory();
}

}  // namespace shardkit::zip
