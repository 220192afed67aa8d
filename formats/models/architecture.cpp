#include "formats/models/architecture.hpp"

namespace shardkit::models {

std::string model_type_of(const Json& config) {
  const Json type = config.value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

Json with_defaults(const Json& config) { return config; }

std::optional<Architecture> Architecture::of(const Json&) { return {}; }
bool Architecture::has_tensor(std::string_view) const { return false; }
bool Architecture::lacks_module(std::string_view) const { return false; }
std::optional<std::string> Architecture::tied_to(std::string_view) const { return {}; }

}  // namespace shardkit::models
