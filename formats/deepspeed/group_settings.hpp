/// The settings of an optimizer's group, as PyTorch's optimizers want them. dcp.load() asks for
/// every setting that the new job's optimizer has, and fails on one that the checkpoint lacks.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::deepspeed {

/// A setting under which PyTorch may make another update than the saved optimizer did.
struct DoubtfulSetting {
  std::string name;
  std::string reason;
};

/// Whether the group is one of Adam or AdamW, be they PyTorch's or another library's. `states`
/// names the arrays that its optimizer keeps.
[[nodiscard]] bool is_adam_group(pickle::Value group, std::span<const std::string> states,
                                 pickle::Value ds_config);

/// Each of these adds the settings that PyTorch's optimizer has and the group lacks, with the
/// values that keep the update as it was. A group that is not SGD's stays as it is.
[[nodiscard]] std::vector<DoubtfulSetting> complete_adam_group(pickle::Value group,
                                                               pickle::Value ds_config,
                                                               std::string_view ds_version);
void complete_sgd_group(pickle::Value group);

}  // namespace shardkit::deepspeed
