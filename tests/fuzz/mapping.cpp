#include "tests/fuzz/mapping.hpp"

#include <algorithm>
#include <stdexcept>

#include "formats/models/correspondence.hpp"

namespace shardkit::fuzz {
namespace {

/// It has what the seeds and the built-in files ask for.
constexpr std::string_view kSmallConfig = R"({
  "num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 6, "vocab_size": 11,
  "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": true,
  "num_local_experts": 3, "moe_intermediate_size": 5, "n_shared_experts": 1,
  "first_k_dense_replace": 1, "q_lora_rank": 3, "kv_lora_rank": 4, "qk_nope_head_dim": 3,
  "qk_rope_head_dim": 2, "v_head_dim": 5, "rms_norm_eps": 1e-5,
  "depth": 3, "text": {"width": 6}, "gated_layers": [1]})";

/// A link that leaves its tensor would make a view that leaves its record.
void require_link_inside(const AxisMap& map, const Shape& sizes, const Shape& shape) {
  if (std::ranges::count(sizes, 0) > 0) return;
  Shape last = map.origin;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    last.at(map.steps.at(axis).dim) += (sizes[axis] - 1) * map.steps[axis].length;
  }
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (last.at(dim) >= shape[dim]) throw std::logic_error("a link leaves its tensor");
  }
}

}  // namespace

void apply_mapping(std::string_view text) {
  static const models::ModelSettings facts{.config = parse_json(kSmallConfig),
                                           .args = parse_json(R"({"num_layers": 2, "depth": 3})")};
  const models::Mapping mapping = models::parse_mapping("mapping.json", text);
  for (const models::Framework& framework : mapping.frameworks) {
    for (const models::Dialect& dialect : framework.dialects) {
      models::Scope scope(mapping, framework, dialect, facts);
      const models::Correspondence made = models::apply_config(framework, dialect, scope);
      for (const models::Link& link : made.links) {
        require_link_inside(link.in_stored, link.sizes, made.stored.at(link.stored).shape);
        require_link_inside(link.in_hf, link.sizes, made.hf.at(link.hf).shape);
      }
      scope.run_checks();
    }
  }
}

}  // namespace shardkit::fuzz
