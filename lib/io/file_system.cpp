#include "lib/io/file_system.hpp"

#include <linux/magic.h>

#include <algorithm>
#include <array>

#include "lib/io/direct_io.hpp"

namespace shardkit {

FileSystem file_system_of(const Posix& posix, const std::string& path) {
  struct Row {
    uint32_t magic;
    FileSystem traits;
  };
  // The kernel's headers lack these, or did until lately.
  constexpr uint32_t kZfs = 0x2fc12fc1;
  constexpr uint32_t kBcachefs = 0xca451a4e;
  constexpr uint32_t kExfat = 0x2011bab0;
  constexpr uint32_t kUnknown = 0;
  constexpr uint32_t kFuse = 0x65735546;
  constexpr FileSystem kDirectDisk{
      .writes_by_turns = true, .reads_direct = true, .writes_direct = true};
  constexpr std::array kKnown = {
      // FUSE asks for all of a direct read at once, but for a cached one 128 KiB at a time.
      Row{kFuse, {.latency = Latency::network, .reads_direct = true}},
      Row{TMPFS_MAGIC, {.latency = Latency::memory, .writes_by_turns = true}},
      Row{RAMFS_MAGIC, {.latency = Latency::memory, .writes_by_turns = true}},
      Row{EXT4_SUPER_MAGIC, kDirectDisk},
      Row{XFS_SUPER_MAGIC, kDirectDisk},
      Row{OVERLAYFS_SUPER_MAGIC, {}},
      Row{BTRFS_SUPER_MAGIC, {}},
      Row{F2FS_SUPER_MAGIC, {}},
      Row{SQUASHFS_MAGIC, {}},
      Row{MSDOS_SUPER_MAGIC, {}},
      Row{kZfs, {}},
      Row{kBcachefs, {}},
      Row{kExfat, {}},
      Row{kUnknown, {}},
  };
  const FileSystemKind kind = posix.kind_of_file_system(path.c_str());
  const auto* const row = std::ranges::find(kKnown, kind.magic, &Row::magic);
  // Clusters have too many file systems to list, and taking a quick one for slow costs only memory.
  if (row == kKnown.end()) return {.latency = Latency::network};
  FileSystem traits = row->traits;
  traits.writes_direct = traits.writes_direct && kind.block_bytes <= page_bytes();
  return traits;
}

}  // namespace shardkit
