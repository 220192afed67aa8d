/// Layout files: a mesh, and rules that place the tensors on it. docs/layouts.md describes them.
#pragma once

#include <string>
#include <vector>

#include "lib/layout/layout.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit {

struct LayoutRule {
  std::string match;
  /// There is one placement for each axis of the mesh. If there are none, `chunks` lists the boxes
  /// with their ranks.
  std::vector<Placement> placements;
  std::vector<std::pair<int, Box>> chunks;
};

struct LayoutFile {
  std::string name;
  Mesh mesh;
  std::vector<LayoutRule> rules;
};

/// Parses a layout file. Throws an Error that names the file, the rule and the cause.
[[nodiscard]] LayoutFile parse_layout_file(std::string name, std::string_view text);

/// "rule 2 ('*.wq')", for messages.
[[nodiscard]] std::string rule_label(size_t index, const std::string& match);

/// Places each entry by the first rule that matches it. Throws an Error that names the file, the
/// rule and the cause.
[[nodiscard]] Layout apply_layout_file(const LayoutFile& file, const StateDict& state_dict,
                                       Findings& warnings);

}  // namespace shardkit
