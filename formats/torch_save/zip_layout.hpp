/// The numbers of the zip format that its reader and its writer share.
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

constexpr std::uint16_t kHasDescriptor = 0x0008;
constexpr std::uint16_t kUtf8Names = 0x0800;
constexpr std::uint16_t kZip64Extra = 0x0001;
/// In a 32-bit field: the true value is in the zip64 extra field.
constexpr std::int64_t kSeeZip64 = 0xffffffff;

}  // namespace shardkit::zip
