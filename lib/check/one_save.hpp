/// Whether the files of one part are of one save. A file that is left from another save has valid
/// CRCs, so only what the files store twice can show it.
///
/// These checks take the state dict as it is stored. A selection of keys makes no difference to
/// them, since a counter speaks for all that is in its file.
#pragma once

#include <vector>

#include "lib/state_dict/findings.hpp"

namespace shardkit {

struct SaveCheck {
  Findings findings;
  /// The records whose CRCs were checked on the way, which a scan need not read again.
  std::vector<uint32_t> sound_records;
  /// Set by check_master_weights(), if it could read every master weight and its working copy.
  bool has_compared_all = false;
};

/// How much of the master weights is compared with their working copies.
enum class Comparing : std::uint8_t {
  everything,
  /// The start of each chunk, and the rest only if some start differs. Training changes nearly all
  /// of a tensor, so this finds another save for a job that would not otherwise read both copies.
  samples_first,
};

/// Collective, and every member gets the result. It checks the counters and the master weights, and
/// leaves any other damage that it meets for the caller to find.
[[nodiscard]] SaveCheck check_one_save(const StateDict& stored, Comparing comparing,
                                       const Runtime& runtime);

}  // namespace shardkit
