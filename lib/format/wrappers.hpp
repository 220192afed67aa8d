/// A wrapper subclass holds a plain tensor, which is all that jobs read. Its class and its other
/// attributes may give those elements another meaning, so a writer keeps the record where it can.
#pragma once

#include "lib/format/format.hpp"

namespace shardkit {

/// Whether a profile says that the value of such a wrapper is just the tensor in it.
[[nodiscard]] bool is_plain_wrapper(const std::string& type);

/// Whether the entry's records hold more than its elements can give back, so that its chunks should
/// stay as they are. Requires read_storage_layouts().
[[nodiscard]] bool needs_its_records(const Source& source, const Entry& entry);

/// Whether a writer that can copy the tensor's records whole should do so.
[[nodiscard]] inline bool keeps_records(const WriteJob& job, const Entry& entry) {
  return needs_its_records(job.source, entry) && job.dtype(entry) == entry.dtype;
}

}  // namespace shardkit
