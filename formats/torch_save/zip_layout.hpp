/// The numbers of the zip format, for its reader and its writer.
#pragma once

#include <cstdint>

namespace shardkit::zip {

constexpr std::uint32_t kLocalSignature = 0x04034b50;
constexpr std::uint32_t kCentralSignature = 0x02014b50;
constexpr std::uint32_t kDescriptorSignature = 0x08074b50;
constexpr std::uint32_t kEndSignature = 0x06054b50;
constexpr std::uint32_t kEnd64Signature = 0x06064b50;
constexpr std::uint32_t kLocatorSignature = 0x07064b50;

constexpr std::int64_t kLocalBytes = 30;
constexpr std::int64_t kCentralBytes = 46;
constexpr std::int64_t kDescriptorBytes = 16;
constexpr std::int64_t kEndBytes = 22;
constexpr std::int64_t kEnd64Bytes = 56;
constexpr std::int64_t kLocatorBytes = 20;

/// Each block of an extra field starts with its id and its length.
constexpr std::int64_t kExtraHeaderBytes = 4;

// Methods.
constexpr std::uint16_t kStored = 0;
constexpr std::uint16_t kDeflated = 8;

// Flags.
constexpr std::uint16_t kHasDescriptor = 0x0008;
constexpr std::uint16_t kUtf8Names = 0x0800;
/// The flags for encryption, a patch, strong encryption and a masked header.
constexpr std::uint16_t kUnreadableFlags = 0x0001 | 0x0020 | 0x0040 | 0x2000;

/// The external attribute that makes a member a folder.
constexpr std::uint32_t kFolderAttribute = 0x10;

constexpr std::uint16_t kZip64Extra = 0x0001;
/// In a 32-bit field, this means that the true value is in the zip64 extra field.
constexpr std::int64_t kSeeZip64 = 0xffffffff;

/// A number of type T that lies this many bytes from the start of its record.
template <class T>
struct Field {
  int offset_bytes;
};

/// Every zip record starts with a signature.
constexpr Field<std::uint32_t> kSignature{0};

namespace local_header {
constexpr Field<std::uint16_t> kFlags{6};
constexpr Field<std::uint16_t> kMethod{8};
constexpr Field<std::uint32_t> kCrc{14};
constexpr Field<std::uint32_t> kSize{22};
constexpr Field<std::uint16_t> kNameBytes{26};
constexpr Field<std::uint16_t> kExtraBytes{28};
}  // namespace local_header

/// Follows the data of a member whose flags have kHasDescriptor.
namespace data_descriptor {
constexpr Field<std::uint32_t> kCrc{4};
constexpr Field<std::uint32_t> kSize{12};
}  // namespace data_descriptor

namespace central_entry {
constexpr Field<std::uint16_t> kFlags{8};
constexpr Field<std::uint16_t> kMethod{10};
constexpr Field<std::uint32_t> kCrc{16};
constexpr Field<std::uint32_t> kStoredSize{20};
constexpr Field<std::uint32_t> kSize{24};
constexpr Field<std::uint16_t> kNameBytes{28};
constexpr Field<std::uint16_t> kExtraBytes{30};
constexpr Field<std::uint16_t> kCommentBytes{32};
constexpr Field<std::uint16_t> kDisk{34};
constexpr Field<std::uint32_t> kAttributes{38};
constexpr Field<std::uint32_t> kHeaderOffset{42};
}  // namespace central_entry

namespace end_record {
constexpr Field<std::uint16_t> kDisk{4};
constexpr Field<std::uint16_t> kDirectoryDisk{6};
constexpr Field<std::uint16_t> kMembersOnDisk{8};
constexpr Field<std::uint16_t> kMemberCount{10};
constexpr Field<std::uint32_t> kDirectoryBytes{12};
constexpr Field<std::uint32_t> kDirectoryOffset{16};
constexpr Field<std::uint16_t> kCommentBytes{20};
}  // namespace end_record

namespace end64_record {
/// The record's length, which counts neither its signature nor this field.
constexpr Field<std::uint64_t> kLength{4};
constexpr std::uint64_t kLeastLength = 44;
constexpr Field<std::uint32_t> kDisk{16};
constexpr Field<std::uint32_t> kDirectoryDisk{20};
constexpr Field<std::int64_t> kMembersOnDisk{24};
constexpr Field<std::int64_t> kMemberCount{32};
constexpr Field<std::int64_t> kDirectoryBytes{40};
constexpr Field<std::int64_t> kDirectoryOffset{48};
}  // namespace end64_record

namespace end64_locator {
constexpr Field<std::int64_t> kEnd64Offset{8};
constexpr Field<std::uint32_t> kDiskCount{16};
}  // namespace end64_locator

}  // namespace shardkit::zip
