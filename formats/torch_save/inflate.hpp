#pragma once

#include <memory>

#include "lib/io/readable.hpp"

namespace shardkit::zip {

/// The plain bytes of a deflated member, which lies at `stored` in `file`. They can be read at any
/// offset, and are inflated as they are read, in memory that does not grow with their size.
/// Reading in order is the quickest. A read of damaged data throws Fault.
[[nodiscard]] std::shared_ptr<const Readable> inflated(std::shared_ptr<const Readable> file,
                                                       ByteRange stored, int64_t plain_bytes);

}  // namespace shardkit::zip
