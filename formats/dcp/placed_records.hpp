#pragma once

#include <vector>

#include "formats/dcp/rows.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::dcp {

/// A record, and what the index says about which chunk it holds.
struct PlacedRecord {
  IndexRows::Numbers offsets;
  /// As IndexRows::KeyRow::hint.
  int hint = -1;
  int rank = 0;
  uint32_t record = 0;
};

/// Gives each chunk of the entry the record that PyTorch's reader would find for it.
void attach_records(Entry& entry, const std::vector<PlacedRecord>& records, const IndexRows& rows);

}  // namespace shardkit::dcp
