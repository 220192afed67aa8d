/// Collecting findings, and turning the damage that a parser found into findings that say where it
/// is.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/geometry/box.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit {

/// Collects findings. It lists only the first kListedPerCode of each code and severity, and counts
/// the rest, so that a million faults cost no more than a few.
class Findings {
 public:
  void add(Finding finding);
  void add(const Findings& other);
  /// Adds the warning "`what`: `keys`", unless there are none.
  void warn_of_keys(Code code, std::string_view what, std::span<const std::string> keys);

  /// Takes out all the findings of one code, and returns those that were listed.
  std::vector<Finding> take_out(Code code);
  /// `change` gets each listed finding, and leaves its code as it is.
  void edit(const std::function<void(Finding&)>& change);

  /// Collective. Gives every member all the members' findings.
  void pool(Team& team);

  [[nodiscard]] const std::vector<Finding>& listed() const { return listed_; }
  /// How many findings there are of each code, listed or not.
  [[nodiscard]] const std::map<std::string, int64_t>& totals() const { return totals_; }
  [[nodiscard]] bool has_errors() const;
  /// The listed findings that are errors.
  [[nodiscard]] std::vector<Finding> errors() const;

  /// Throws DamagedError with the errors, if there are any.
  void require_no_errors() const;

  /// The fields that gather() sends.
  friend auto wire_fields(Findings& findings) {
    return std::tie(findings.listed_, findings.totals_, findings.listed_counts_);
  }

 private:
  std::vector<Finding> listed_;
  std::map<std::string, int64_t> totals_;
  std::map<std::string, int64_t> listed_counts_;  ///< By code and severity.
};

[[nodiscard]] Finding wrong_ndim_finding(const EntryInfo& entry, Dims offsets, Dims sizes);

[[nodiscard]] Finding suspect_callable_warning(const std::string& file,
                                               std::span<const std::string> names);

/// A finding about the record of one chunk: it names the key, the file, the box and the bytes.
[[nodiscard]] Finding record_finding(const StateDict& state_dict, ChunkRef chunk,
                                     const Fault& fault);

/// Runs `work`, and turns a Fault in it into a DamagedError about the record of `chunk`.
template <class Work>
auto with_file_context(const StateDict& state_dict, ChunkRef chunk, const Work& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw DamagedError({record_finding(state_dict, chunk, fault)});
  }
}

/// Runs `work`, and makes the findings of a DamagedError in it name the path of `state_dict`.
/// Findings that name a path already are left alone, so the innermost call wins.
void with_path_context(const StateDict& state_dict, const std::function<void()>& work);

}  // namespace shardkit
