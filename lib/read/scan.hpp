/// The pass that checks records in the order of their files, with no regard to geometry.
#pragma once

#include "lib/read/source.hpp"

namespace shardkit {

enum class ScanDepth : std::uint8_t { headers, every_byte };

/// Collective. Checks each readable record that the source does not know yet, and carries on past
/// damage. Records that StateDict::can_read() refuses are left to the check of the index.
[[nodiscard]] Findings scan_records(Source& source, ScanDepth depth);

/// Collective. Ends a job's reading. It reads the gaps that the job left in records, and reads
/// whole each record that was never touched or whose CRC came out wrong. It also checks that no
/// file changed meanwhile. Throws DamagedError or Error.
void verify_rest(Source& source);

}  // namespace shardkit
