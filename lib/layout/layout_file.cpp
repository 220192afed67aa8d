#include "lib/layout/layout_file.hpp"

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

Mesh parse_mesh(const Json& value) {
  Mesh mesh;
  int64_t ranks = 1;
  for (const auto& [name, size] : json_object(value, "\"mesh\"")) {
    mesh.names.push_back(name);
    mesh.sizes.push_back(json_count(size, "the size of mesh axis " + quote(name)));
    if (mesh.sizes.back() == 0) throw_invalid("mesh axis {} has no ranks", quote(name));
    if (mesh.sizes.back() > limits::kRanks / ranks) {
      throw_invalid("the mesh is past the limit of {} ranks", limits::kRanks);
    }
    ranks *= mesh.sizes.back();
  }
  if (mesh.sizes.empty()) throw_invalid("the mesh has no axis");
  require_ndim(mesh.sizes.size());
  return mesh;
}

void parse_rule(const Json& value, const Mesh& mesh, LayoutRule& rule) {
  // "match" is read before any check, so that an error can name the rule by it.
  if (value.contains("match")) rule.match = json_string(value["match"], "\"match\"");
  require_known_members(value, {"match", "placements", "chunks", "comment"});
  static_cast<void>(json_member(value, "match"));  // Throws if it is missing.
  require_key_length(rule.match.size());
  if (value.contains("placements") == value.contains("chunks")) {
    throw_invalid(R"(it needs either "placements" or "chunks")");
  }
  if (value.contains("placements")) {
    for (const Json& text : json_array(value["placements"], "\"placements\"")) {
      rule.placements.push_back(parse_placement(json_string(text, "a placement")));
    }
    if (rule.placements.size() != mesh.sizes.size()) {
      throw_invalid("it has {}, but needs one for each mesh axis: {}",
                    count_of(std::ssize(rule.placements), "placement"),
                    printable(join(mesh.names, ", ")));
    }
    return;
  }
  for (const Json& chunk : json_array(value["chunks"], "\"chunks\"")) {
    require_known_members(chunk, {"rank", "offsets", "sizes", "comment"});
    const int64_t rank = json_count(json_member(chunk, "rank"), "\"rank\"");
    if (rank >= mesh.world_size()) {
      throw_invalid("rank {} is not in a mesh of {}", rank, count_of(mesh.world_size(), "rank"));
    }
    rule.chunks.emplace_back(static_cast<int>(rank),
                             Box{json_counts(json_member(chunk, "offsets"), "\"offsets\""),
                                 json_counts(json_member(chunk, "sizes"), "\"sizes\"")});
  }
}

}  // namespace

std::string rule_label(size_t index, const std::string& match) {
  return fmt::format("rule {}{}", index + 1,
                     match.empty() ? "" : " (" + quote(shorten(match, 80)) + ")");
}

LayoutFile parse_layout_file(std::string name, std::string_view text) {
  LayoutFile file{.name = std::move(name)};
  try {
    const Json root = parse_json(text);
    if (root.contains("format")) {
      throw_invalid("it is a plan file, not a layout; pass it with --plan");
    }
    require_known_members(root, {"mesh", "rules", "comment"});
    file.mesh = parse_mesh(json_member(root, "mesh"));
    for (const Json& rule : json_array(json_member(root, "rules"), "\"rules\"")) {
      parse_rule(rule, file.mesh, file.rules.emplace_back());
    }
  } catch (const Fault& fault) {
    const std::string where =
        file.rules.empty() ? "" : rule_label(file.rules.size() - 1, file.rules.back().match) + ": ";
    throw_cannot_run("{}: {}{}", printable(file.name), where, fault.what());
  }
  return file;
}

}  // namespace shardkit
