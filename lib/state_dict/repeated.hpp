/// What a part's files store once more, beside its entries. A reader only states these facts, and
/// lib/check judges by them whether the files are of one save.
#pragma once

#include <string>

#include "lib/state_dict/entry.hpp"

namespace shardkit {

/// One file's copy of a count of steps that every rank keeps.
struct CounterCopy {
  std::string counter;  ///< All copies of one counter have this name, which messages show.
  std::string file;
  double value = 0;
};

/// The weights that a job computes with, which it gets by rounding its master weights.
struct WorkingCopy {
  std::string master_key;
  /// A tensor of the master's shape. Its key is that of no entry, and says where it is in its file.
  Entry weights;
};

}  // namespace shardkit
