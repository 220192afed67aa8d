#include "lib/check/one_save.hpp"

#include <algorithm>

#include "lib/check/counters.hpp"
#include "lib/check/master_weights.hpp"

namespace shardkit {

SaveCheck check_one_save(const StateDict& stored, Comparing comparing, const Runtime& runtime) {
  SaveCheck result = check_counters(stored, runtime);
  // The master weights would only name the same files again.
  if (result.findings.has_errors()) return result;
  const SaveCheck of_masters = check_master_weights(stored, comparing, runtime);
  result.findings.add(of_masters.findings);
  std::ranges::copy(of_masters.sound_records, std::back_inserter(result.sound_records));
  return result;
}

}  // namespace shardkit
