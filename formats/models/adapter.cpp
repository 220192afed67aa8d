#include "formats/models/adapter.hpp"

namespace shardkit::models {

std::optional<StateDict> view_as_adapter(const StateDict&, const ModelRequest&) { return {}; }

std::optional<StateDict> merge_adapter(const StateDict&, const hugging_face::BaseModel&,
                                       const ModelRequest&, Accounts&) {
  return {};
}

}  // namespace shardkit::models
