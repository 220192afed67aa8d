#include "lib/layout/layout_file.hpp"

#include <algorithm>
#include <unordered_map>

#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/coverage.hpp"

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

void require_tiling(const Shape& shape, const BoxList& boxes) {
  const Coverage coverage = find_coverage(shape, boxes);
  if (!coverage.out_of_bounds.empty()) {
    throw_invalid("chunk {} lies outside it", to_string(boxes[coverage.out_of_bounds[0]]));
  }
  if (!coverage.overlaps.empty()) {
    throw_invalid("chunks {} and {} overlap", to_string(boxes[coverage.overlaps[0].first]),
                  to_string(boxes[coverage.overlaps[0].second]));
  }
  if (!coverage.gaps.empty()) throw_invalid("no chunk holds {}", to_string(coverage.gaps[0]));
}

/// The same box on several ranks is replicated, not overlapping.
Holding hold_listed(const LayoutRule& rule, const Entry& entry) {
  std::vector<std::pair<int, Box>> chunks = rule.chunks;
  for (const auto& [rank, box] : chunks) {
    if (!has_ndim(box, entry.shape.size())) {
      throw_invalid("a chunk with offsets {} and sizes {} has another number of dims",
                    format_shape(box.offsets), format_shape(box.sizes));
    }
  }
  std::stable_sort(chunks.begin(), chunks.end(),
                   [](const auto& a, const auto& b) { return box_less(a.second, b.second); });
  chunks.erase(std::unique(chunks.begin(), chunks.end()), chunks.end());
  Holding holding{.boxes = BoxList(entry.shape.size())};
  BoxList distinct(entry.shape.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto& [rank, box] = chunks[i];
    if (BoxView(box).empty()) continue;
    if (i == 0 || box != chunks[i - 1].second) distinct.push_back(box);
    holding.add(box, rank);
  }
  require_tiling(entry.shape, distinct);
  return holding;
}

/// The axis that fully_shard would own: the first that shards, unless its name says otherwise.
std::optional<size_t> fsdp_axis(const Mesh& mesh, const std::vector<Placement>& placements) {
  for (size_t axis = 0; axis < placements.size(); ++axis) {
    const std::string name = lower_case(mesh.names[axis]);
    const bool other_parallelism = name == "tp" || name == "ep" || name == "etp" || name == "mp" ||
                                   name.starts_with("tensor") || name.starts_with("expert") ||
                                   name.starts_with("model");
    if (placements[axis].dim && !other_parallelism) return axis;
  }
  return std::nullopt;
}

class RuleApplier {
 public:
  explicit RuleApplier(const LayoutFile& file) : file_(file), used_(file.rules.size()) {
    for (size_t i = 0; i < file.rules.size(); ++i) {
      first_spelled_.emplace(file.rules[i].match, i);
      if (has_wildcards(file.rules[i].match)) with_wildcards_.push_back(i);
    }
  }

  Holding hold(const Entry& entry) {
    if (!entry.is_tensor) return hold_everywhere(entry);
    const auto rule = file_.rules.begin() + static_cast<int64_t>(first_match(entry.key));
    if (rule == file_.rules.end()) {
      if (entry.shape.empty()) return hold_everywhere(entry);
      throw_cannot_run(
          R"({}: no rule matches the tensor {}; a last rule with "match": "*" takes all the rest)",
          printable(file_.name), quote(entry.key));
    }
    const size_t index = rule - file_.rules.begin();
    used_[index] = true;
    try {
      Holding holding =
          rule->placements.empty() ? hold_listed(*rule, entry) : hold_placed(*rule, entry);
      if (holding.boxes.empty()) holding.add(whole_box(entry.shape), /*rank=*/0);
      return holding;
    } catch (const Fault& fault) {
      throw_cannot_run("{}: {}: for {} of shape {}, {}", printable(file_.name),
                       rule_label(index, rule->match), quote(entry.key), format_shape(entry.shape),
                       fault.what());
    }
  }

  void warn(Findings& warnings) const {
    for (size_t i = 0; i < used_.size(); ++i) {
      if (used_[i]) continue;
      warnings.add(make_finding(
          Code::unmatched,
          {.message = fmt::format("{}: {} matches no tensor that an earlier rule has not taken",
                                  printable(file_.name), rule_label(i, file_.rules[i].match))}));
    }
    warn_of_uneven_splits(uneven_, warnings);
    warnings.warn_of_keys(
        Code::scattered_shard,
        "some strided shards are not contiguous, and are stored as several chunks; PyTorch takes "
        "each for one box, so do not load them into DTensors of this layout",
        scattered_);
  }

 private:
  /// The number of rules if none matches. A file may have a rule for each tensor, so those that
  /// spell out a key are looked up.
  [[nodiscard]] size_t first_match(const std::string& key) const {
    const auto spelled = first_spelled_.find(key);
    const size_t end = spelled != first_spelled_.end() ? spelled->second : file_.rules.size();
    for (const size_t rule : with_wildcards_) {
      if (rule >= end) break;
      if (glob_matches(file_.rules[rule].match, key)) return rule;
    }
    return end;
  }

  Holding hold_placed(const LayoutRule& rule, const Entry& entry) {
    // Scalars stay whole, since a rule for a parameter also matches its optimizer's scalar step.
    if (entry.shape.empty()) return hold_everywhere(entry);
    const Mesh& mesh = file_.mesh;
    Holding holding{.boxes = BoxList(entry.shape.size()),
                    .placements = normalize(rule.placements, entry.shape.size())};
    const std::optional<size_t> axis = fsdp_axis(mesh, holding.placements);
    if (axis && fully_shard_may_cut(entry) &&
        fully_shard_refuses(entry.shape, mesh.sizes, holding.placements, *axis)) {
      uneven_.push_back(entry.key);
    }
    bool scattered = false;
    for (int rank = 0; rank < mesh.world_size(); ++rank) {
      const std::vector<Box> boxes =
          boxes_at(entry.shape, mesh.sizes, holding.placements, mesh.coordinate_of(rank));
      scattered = scattered || boxes.size() > 1;
      for (const Box& box : boxes) {
        if (!BoxView(box).empty()) holding.add(box, rank);
      }
      if (static_cast<int64_t>(holding.boxes.size()) > limits::kChunks) {
        throw_invalid("the chunks are past the limit of {}", limits::kChunks);
      }
    }
    if (scattered) scattered_.push_back(entry.key);
    return holding;
  }

  const LayoutFile& file_;
  std::unordered_map<std::string_view, size_t> first_spelled_;
  std::vector<size_t> with_wildcards_;
  std::vector<bool> used_;
  std::vector<std::string> uneven_;
  std::vector<std::string> scattered_;
};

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

Layout apply_layout_file(const LayoutFile& file, const StateDict& state_dict, Findings& warnings) {
  Layout layout{.world_size = file.mesh.world_size(), .mesh = file.mesh};
  RuleApplier rules(file);
  for (const Entry& entry : state_dict.entries()) layout.holdings.push_back(rules.hold(entry));
  rules.warn(warnings);
  return layout;
}

}  // namespace shardkit
