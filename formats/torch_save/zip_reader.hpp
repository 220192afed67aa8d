/// Reading the zips that torch.save writes, also after a zip tool has packed them again.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "lib/io/readable.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit::zip {

/// How every zip starts.
constexpr std::string_view kMagic = "PK\3\4";

struct Member {
  std::string_view name;  ///< The name without the folder that all members share.
  int64_t header_offset = 0;
  int64_t size = 0;
  uint32_t crc = 0;
  int64_t stored_size = 0;  ///< The size in the zip, which is smaller if it is deflated.
  bool is_deflated = false;
};

/// Maps the offset of a member's local header to the offset of its data.
using DataOffsets = std::map<int64_t, int64_t>;

/// The Fault of a zip that starts well but has no end record.
class CutShort : public Fault {
 public:
  CutShort()
      : Fault(std::nullopt, "its zip has no end: it is cut short, or other bytes follow it") {}
};

/// The Error of a zip whose members are compressed in a way that PyTorch does not read either.
class UnsupportedMethod : public Error {
 public:
  using Error::Error;
};

/// Reads one zip at a time. Damage throws Fault.
class Reader {
 public:
  /// Reads the directory of `bytes`, which must outlive its use. A reader can be used again.
  void open(const Readable& bytes);

  /// Throws Fault if the directory has something that PyTorch's reader refuses, though a zip of
  /// another program may have it: a member outside the one folder, encryption, or several disks.
  void require_loadable() const;

  /// The members that are files.
  [[nodiscard]] const std::vector<Member>& members() const { return members_; }
  [[nodiscard]] const Member* find(std::string_view name) const;
  [[nodiscard]] const Member& get(std::string_view name) const;

  /// Where the member's data is, deflated or not, which only its local header tells.
  [[nodiscard]] Checksummed locate(const Member& member);

  /// Gives locate() the offsets of some members' data, so that it need not read their headers.
  void set_data_offsets(DataOffsets offsets) { data_offsets_ = std::move(offsets); }
  [[nodiscard]] int64_t directory_offset() const { return directory_offset_; }

  /// The member's plain data with its CRC checked, valid until the next call.
  [[nodiscard]] std::string_view read(const Member& member);

 private:
  /// What an end record says.
  struct Directory {
    ByteRange bytes;
    int64_t count = 0;
    int64_t count_on_disk = 0;
    uint32_t disk = 0;
    uint32_t first_disk = 0;
  };

  /// The bytes of `range`: in place if they are in memory already, else read into `spare`.
  std::string_view view(ByteRange range, std::string& spare) const;
  /// Where the end record is, which only a comment may follow.
  int64_t find_end_record();
  Directory find_directory();
  void read_directory(const Directory& directory);
  /// Throws Error for a method that is not supported, and Fault if the method is only garbled.
  void check_method(const Member& member, std::uint16_t method);
  void note_unloadable(std::string_view name, const char* reason);

  const Readable* bytes_ = nullptr;
  int64_t directory_offset_ = 0;
  std::vector<Member> members_;  ///< Sorted by name if there are many.
  // All but the tensor data lies in a record's two ends, which one read each brings in.
  std::string head_;
  std::string tail_;
  std::string directory_;
  std::string spare_;
  DataOffsets data_offsets_;
  std::string why_unloadable_;  ///< Empty if require_loadable() has nothing to say.
};

/// The offset of the data that follows the local `header` at `offset`; -1 if it is no local header.
[[nodiscard]] int64_t data_offset_after(std::string_view header, int64_t offset);

/// A member that was found by walking a zip from its front.
struct LeadingMember {
  std::string_view name;
  int64_t data_offset = 0;
  /// The member's data with its CRC checked; nothing if it runs past the bytes that were given.
  std::optional<std::string_view> data;
};

/// The members that begin in `head`, as far as they can be made out.
[[nodiscard]] std::vector<LeadingMember> leading_members(std::string_view head);

/// The plain bytes of a deflated member, which lies at `stored` in `file`. They can be read at any
/// offset, and are inflated as they are read, in memory that does not grow with their size.
/// Reading in order is the quickest. A read of damaged data throws Fault.
[[nodiscard]] std::shared_ptr<const Readable> inflated(std::shared_ptr<const Readable> file,
                                                       ByteRange stored, int64_t plain_bytes);

}  // namespace shardkit::zip
