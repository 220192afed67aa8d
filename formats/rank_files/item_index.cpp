#include "formats/rank_files/item_index.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::rank_files {
namespace {

/// Nothing if the names do not follow from the ranks.
std::optional<NamePattern> pattern_of_paths(const std::vector<std::string>& names) {
  NamePattern pattern = NamePattern::of(names.front());
  const NamePattern last = NamePattern::of(names.back());
  if (pattern.skeleton() != last.skeleton()) return std::nullopt;
  for (size_t i = 0; i < pattern.fields.size(); ++i) {
    NameField& field = pattern.fields[i];
    if (field.number() == 0 && last.fields[i].number() == std::ssize(names) - 1) {
      field.role = NameField::Role::rank;
    }
  }
  const bool fits =
      pattern.rank_field() != nullptr && pattern.spell_all({.sizes = {std::ssize(names)}}) == names;
  return fits ? std::optional(pattern) : std::nullopt;
}

Family::Content content_in_layout(pickle::Value layout, const std::string& item) {
  if (layout.is(pickle::Kind::none)) return Family::Content::state_dict;
  const std::string_view type =
      pickle::get_item(pickle::get_item(layout, "serialization_format"), "type").text();
  if (type == "TorchSerialization") return Family::Content::state_dict;
  if (type == "SafetensorsSerialization") return Family::Content::bare_shards;
  throw_cannot_run("the item {} holds tensors in the format {}, which is not supported",
                   quote(item), quote(shorten(type, 60)));
}

}  // namespace

bool is_item_index(const Store& store, const std::string& path) {
  constexpr int64_t kHeadBytes = 4 * kKiB;
  try {
    const std::string head = store.glance(path, kHeadBytes).value_or("");
    return head.find("nested_path_to_metadata") != std::string::npos ||
           head.find("rank_to_layout_info") != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::pair<pickle::Value, pickle::Value>> pairs_of(pickle::Value dict) {
  const std::vector<pickle::Value>* items = pickle::mapping_items(dict);
  if (items == nullptr) throw_damage("it has {} in place of a dict", pickle::describe_kind(dict));
  std::vector<std::pair<pickle::Value, pickle::Value>> pairs;
  for (size_t i = 0; i + 1 < items->size(); i += 2) {
    pairs.emplace_back((*items)[i], (*items)[i + 1]);
  }
  return pairs;
}

NestingPath parse_item_path(const std::string& item, std::string_view json) {
  require_key_length(json.size());
  const Json steps = parse_json(json);
  NestingPath path{item};
  for (const Json& step : json_array(steps, "a tensor's path")) {
    if (step.is_number_integer()) {
      path.push_back(PathStep::integer_key(step.get<int64_t>()));
    } else {
      path.emplace_back(json_string(step, "a step of a tensor's path"));
    }
  }
  return path;
}

std::string spell_item_path(const NestingPath& path) {
  Json steps = Json::array();
  for (const PathStep& step : std::span(path).subspan(1)) {
    const bool is_number = step.enters_list() || step.kind() == PathStep::Kind::integer_key;
    steps.push_back(is_number ? Json(step.number()) : Json(step.text()));
  }
  return dump_json(steps);
}

ItemIndex::ItemIndex(const Readable& file) : budget_(file.size(), "the index of items") {
  decoded_ = pickle::decode(document_.keep(read_all(file, limits::kIndexBytes)), document_);
  const pickle::Value* version = pickle::find_item(root(), "version");
  if (version == nullptr || !version->is_text("2.0")) {
    const bool has_text = version != nullptr && version->is(pickle::Kind::text);
    throw_cannot_run("torch_checkpointing's metadata of version {} is not supported, only 2.0",
                     has_text ? quote(shorten(version->text(), 20)) : "unknown");
  }
}

int ItemIndex::world_size() const {
  const int64_t ranks = pickle::get_item(root(), "world_size").integer();
  if (ranks < 1 || ranks > limits::kRanks) throw_damage("its world size is {}", ranks);
  return static_cast<int>(ranks);
}

pickle::Value ItemIndex::items() const { return pickle::get_item(root(), "metadata"); }

std::vector<Family> ItemIndex::families() {
  std::vector<Family> found;
  for (const auto& [name, item] : pairs_of(items())) {
    require_key_length(name.text().size());
    Family family{.stem = std::string(name.text()), .has_prefix = true};
    budget_.spend(world_size());
    family.names.resize(world_size());
    std::set<std::string> seen;
    for (const auto& [rank, layout] : pairs_of(pickle::get_item(item, "rank_to_layout_info"))) {
      if (rank.integer() < 0 || rank.integer() >= world_size()) {
        throw_damage("the item {} has a file for rank {} of {}", quote(family.stem), rank.integer(),
                     world_size());
      }
      family.content = content_in_layout(layout, family.stem);
      std::string file = layout.is(pickle::Kind::none)
                             ? fmt::format("{}_{}.pt", family.stem, rank.integer())
                             : std::string(pickle::get_item(layout, "file_path").text());
      budget_.spend(file.size());
      // Ranks that hold the same values may share one file.
      if (seen.insert(file).second) family.names[rank.integer()] = std::move(file);
    }
    family.pattern = pattern_of_paths(family.names);
    found.push_back(std::move(family));
  }
  return found;
}

}  // namespace shardkit::rank_files
