/// Turning damage that a parser found into findings that say where it is.
#pragma once

#include <functional>

#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// A finding about the record of one chunk: it names the key, the file, the box and the bytes.
[[nodiscard]] Finding record_finding(const StateDict& state_dict, ChunkRef chunk,
                                     const Fault& fault);

/// Runs `work`, and turns a Fault in it into a DamagedError about the record of `chunk`.
template <class Work>
auto blaming(const StateDict& state_dict, ChunkRef chunk, const Work& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw DamagedError({record_finding(state_dict, chunk, fault)});
  }
}

/// Runs `work`, and makes the findings of a DamagedError in it say which checkpoint they are about.
/// Those that say so already are left alone, so the innermost call wins.
void naming_checkpoint(const StateDict& state_dict, const std::function<void()>& work);

}  // namespace shardkit
