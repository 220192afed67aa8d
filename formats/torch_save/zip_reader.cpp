#include "formats/torch_save/zip_reader.hpp"

#include <algorithm>

#include "formats/torch_save/zip_layout.hpp"
#include "lib/support/bytes.hpp"
#include "lib/support/crc.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit::zip {
namespace {

using std::uint16_t;

constexpr int64_t kEdgeBytes = 1024;
constexpr size_t kFewMembers = 16;

std::string_view without_folder(std::string_view name) { return name.substr(name.find('/') + 1); }

/// Replaces those of a central entry's fields that say kSeeZip64, in the format's order.
void apply_zip64(std::string_view extra, std::initializer_list<int64_t*> fields) {
  for (ByteReader blocks(extra, "a zip entry"); blocks.rest().size() >= 4;) {
    const auto id = blocks.take<uint16_t>();
    ByteReader block(blocks.take(blocks.take<uint16_t>()), "a zip64 field");
    if (id != kZip64Extra) continue;
    for (int64_t* field : fields) {
      if (*field == kSeeZip64) *field = block.take<int64_t>();
    }
  }
}

void require_stored(uint16_t method) {
  constexpr uint16_t kDeflate = 8;
  if (method == kDeflate) {
    throw_cannot_run(
        "a zip with deflated members is not supported; torch.save writes none, so load it and save "
        "it again");
  }
  if (method != 0) throw_damage("a zip member has the unknown method {}", method);
}

/// The length of the data that `rest` starts with, by the descriptor that follows and repeats it.
std::optional<uint32_t> find_descriptor(std::string_view rest) {
  for (uint32_t at = 0; at + kDescriptorBytes <= std::ssize(rest); ++at) {
    if (load<uint32_t>(&rest[at]) == kDescriptorSignature && load<uint32_t>(&rest[at + 12]) == at) {
      return at;
    }
  }
  return std::nullopt;
}

}  // namespace

void Reader::open(const Readable& bytes) {
  bytes_ = &bytes;
  head_.clear();
  tail_.clear();
  if (bytes.memory() == nullptr) {
    head_ = read_head(bytes, bytes.size() <= 2 * kEdgeBytes ? bytes.size() : kEdgeBytes);
    if (std::ssize(head_) < bytes.size()) {
      tail_ = bytes.read({bytes.size() - kEdgeBytes, kEdgeBytes});
    }
  }
  const std::string_view start = view({0, std::min(bytes.size(), kLocalBytes)}, spare_);
  if (start.size() < 4 || load<uint32_t>(start.data()) != kLocalSignature) {
    const bool zeros = !start.empty() && start.find_first_not_of('\0') == std::string_view::npos;
    throw_damage("it is no torch.save record: it starts with {}",
                 zeros ? "zeros" : quote(start.substr(0, 8)));
  }
  const auto [directory, count] = find_directory();
  directory_offset_ = directory.offset;
  read_directory(view(directory, directory_), count);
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
  if (range.length > limits::kIndexBytes)
    throw_damage(Code::limit, "a zip member is past the limit of 4 GiB");
  return spare = bytes_->read(range);
}

std::pair<ByteRange, int64_t> Reader::find_directory() {
  const int64_t end_offset = bytes_->size() - kEndBytes;
  const std::string_view end =
      view({std::max<int64_t>(end_offset, 0), end_offset < 0 ? 0 : kEndBytes}, spare_);
  if (end.empty() || load<uint32_t>(end.data()) != kEndSignature) throw CutShort();
  int64_t count = load<uint16_t>(&end[10]);
  ByteRange directory{load<uint32_t>(&end[16]), load<uint32_t>(&end[12])};
  if (end_offset >= kLocatorBytes + kEnd64Bytes) {
    const std::string_view locator = view({end_offset - kLocatorBytes, kLocatorBytes}, spare_);
    if (load<uint32_t>(locator.data()) == kLocatorSignature) {
      const std::string_view end64 = view({load<int64_t>(&locator[8]), kEnd64Bytes}, spare_);
      if (load<uint32_t>(end64.data()) != kEnd64Signature) {
        throw_damage("its zip64 end record is not where it should be");
      }
      count = load<int64_t>(&end64[32]);
      directory = {load<int64_t>(&end64[48]), load<int64_t>(&end64[40])};
    }
  }
  return {directory, count};
}

void Reader::read_directory(std::string_view directory, int64_t count) {
  members_.clear();
  ByteReader reader(directory, "its zip directory");
  for (int64_t i = 0; i < count; ++i) {
    const char* entry = reader.take(kCentralBytes).data();
    if (load<uint32_t>(entry) != kCentralSignature) throw_damage("its zip directory is garbled");
    require_stored(load<uint16_t>(entry + 10));
    Member member{.name = without_folder(reader.take(load<uint16_t>(entry + 28))),
                  .header_offset = load<uint32_t>(entry + 42),
                  .size = load<uint32_t>(entry + 24),
                  .crc = load<uint32_t>(entry + 16)};
    int64_t stored_size = load<uint32_t>(entry + 20);
    apply_zip64(reader.take(load<uint16_t>(entry + 30)),
                {&member.size, &stored_size, &member.header_offset});
    reader.take(load<uint16_t>(entry + 32));
    if (stored_size != member.size) {
      throw_damage("its zip directory gives {} two sizes", quote(member.name));
    }
    members_.push_back(member);
  }
  // Members that overlap could make a reader go over the same bytes without end.
  int64_t room = directory_offset_;
  for (const Member& member : members_) {
    if (member.size < 0 || member.size > room)
      throw_damage("its zip members are larger than it is");
    room -= member.size;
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
  const char* header = view({member.header_offset, kLocalBytes}, spare_).data();
  const ByteRange data{member.header_offset + kLocalBytes + load<uint16_t>(header + 26) +
                           load<uint16_t>(header + 28),
                       member.size};
  if (load<uint32_t>(header) != kLocalSignature || !range_within(data, directory_offset_)) {
    throw_damage("the zip header of {} is garbled", quote(member.name));
  }
  return {data, member.crc};
}

std::string_view Reader::read(const Member& member) {
  const std::string_view data = view(locate(member).bytes, spare_);
  if (member.crc != 0 && crc_of(data) != member.crc) {
    throw_damage("its {} fails its CRC", printable(member.name));
  }
  return data;
}

std::vector<LeadingMember> leading_members(std::string_view head) {
  std::vector<LeadingMember> members;
  for (size_t at = 0;
       at + kLocalBytes <= head.size() && load<uint32_t>(&head[at]) == kLocalSignature;) {
    const char* header = &head[at];
    const size_t name_bytes = load<uint16_t>(header + 26);
    const size_t data_offset = at + kLocalBytes + name_bytes + load<uint16_t>(header + 28);
    if (data_offset > head.size() || load<uint16_t>(header + 8) != 0) break;
    LeadingMember& member = members.emplace_back();
    member.name = without_folder(head.substr(at + kLocalBytes, name_bytes));
    member.data_offset = static_cast<int64_t>(data_offset);

    const std::string_view rest = head.substr(data_offset);
    const bool described = (load<uint16_t>(header + 6) & kHasDescriptor) != 0;
    const std::optional<uint32_t> size =
        described ? find_descriptor(rest) : load<uint32_t>(header + 22);
    if (!size || *size > rest.size()) break;
    const auto crc = load<uint32_t>(described ? &rest[*size + 4] : header + 14);
    if (crc != 0 && crc != crc_of(rest.substr(0, *size))) break;
    member.data = rest.substr(0, *size);
    at = data_offset + *size + (described ? kDescriptorBytes : 0);
  }
  return members;
}

}  // namespace shardkit::zip
