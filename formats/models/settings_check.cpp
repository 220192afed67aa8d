#include "formats/models/settings_check.hpp"

namespace shardkit::models {

std::vector<Finding> judge_settings(const Mapping& mapping, const Framework& framework,
                                    const Dialect& dialect, const ModelSettings& settings) {
  Scope(mapping, framework, dialect, settings).run_checks();
  return {};
}

}  // namespace shardkit::models
