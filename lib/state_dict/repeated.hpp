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
  /// A tensor of the master's shape. Unless it is an entry too, its key says where it is in its
  /// file.
  Entry weights;
  /// True if `weights` is an entry, and the files do not say whose master this is. A reader has
  /// worked that out, and the values are its proof.
  bool proves_placement = false;
  /// True if the job may have saved before its ranks had exchanged their new weights. Each rank
  /// then has the new values only of those whose master weights it holds.
  bool may_lag = false;
};

}  // namespace shardkit
