#include "formats/models/config_fit.hpp"

namespace shardkit::models {

std::vector<std::string> find_misfits(const StateDict&, const Json&) { return {}; }

}  // namespace shardkit::models
