#include "formats/models/conversion.hpp"

namespace shardkit::models {

Correspondence conversion_on_load(const Json&, std::span<const NamedTensor> saved) {
  Correspondence made;
  made.link_unchanged(saved);
  return made;
}

Correspondence conversion_on_save(const Json& config, std::span<const NamedTensor> in_memory) {
  return conversion_on_load(config, in_memory);
}

StateDict as_in_memory(const StateDict& saved, const Json&, const Runtime&) { return saved; }

}  // namespace shardkit::models
