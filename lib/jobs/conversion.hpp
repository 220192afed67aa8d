#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "lib/format/format.hpp"
#include "lib/io/sink.hpp"
#include "shardkit/convert.hpp"

namespace shardkit {

/// Writes one checkpoint in one format. The calls come in the order in which they stand here, and
/// all are collective.
class Conversion {
 public:
  /// Checks the options and the index, and settles the layout. `runtime` must outlive this.
  /// `folder` is where it goes in the output: nothing, or a relative path and a slash.
  Conversion(std::shared_ptr<const StateDict> state_dict, std::string folder,
             ConvertOptions options, const Runtime& runtime);

  // The plan points into this object.
  Conversion(const Conversion&) = delete;
  Conversion& operator=(const Conversion&) = delete;
  ~Conversion() = default;

  [[nodiscard]] const StateDict& state_dict() const { return *state_dict_; }
  [[nodiscard]] const std::string& folder() const { return folder_; }

  /// Settles which bytes go where.
  void make_plan();
  [[nodiscard]] const CopyPlan& plan() const { return plan_; }

  /// Adds its keys to the report, and gives it its format and world size if it has none yet.
  void describe(ConvertReport& report) const;

  /// Returns the number of bytes written, on the leader.
  int64_t copy(Sink& sink);

  /// The warnings since the last call.
  [[nodiscard]] Findings take_warnings() { return std::exchange(warnings_, {}); }

 private:
  void repad_for_layout();
  void warn_of_flat_parameters();
  void warn_of_changed_format();

  std::shared_ptr<const StateDict> state_dict_;
  std::string folder_;
  ConvertOptions options_;
  const Runtime& runtime_;
  const Format& format_;
  WriteTraits writes_;
  Findings warnings_;

  Layout layout_;
  std::optional<Source> source_;
  SavePlan save_plan_;
  std::optional<WriteJob> job_;
  CopyPlan plan_;
};

}  // namespace shardkit
