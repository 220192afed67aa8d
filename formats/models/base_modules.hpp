/// The modules that a job may lack though its base has them: towers that it froze or never built,
/// multi-token prediction (MTP) layers, and whatever else the model's class does not load.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "formats/models/architecture.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// Whether a tensor of this name is in an MTP layer.
[[nodiscard]] bool is_of_mtp(std::string_view name, const Json& config);

/// Makes the config count no MTP layers. Returns the members that did.
[[nodiscard]] std::vector<std::string> remove_mtp_counts(Json& config);

class BaseModules {
 public:
  /// Both arguments must outlive the object.
  BaseModules(const Json& config, const std::optional<Architecture>& architecture)
      : config_(config), architecture_(architecture) {}

  /// Notes that the job has this tensor. All names are those in memory.
  void add_trained(const std::string& name);

  /// Whether the tensor lies in such a module, of which the job has nothing at all.
  [[nodiscard]] bool may_fill(const std::string& name) const;

 private:
  const Json& config_;
  const std::optional<Architecture>& architecture_;
  std::set<std::string, std::less<>> trained_modules_;
};

}  // namespace shardkit::models
