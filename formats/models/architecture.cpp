// architectures.json has a row for each model_type, and one called TYPE/CLASS for each class that
// lacks the type's usual body. A row has these members, each left out if it is empty.
//   class, bare  The class with the type's usual head, and the one with none.
//   body         The attribute in which the first holds the second.
//   tensors      The tree of the first's modules. A list is a tensor that every config gives, with
//                the members that state its dims. Any other tensor is null, or "num_labels" if it
//                has a row for each label. True is a module that only some settings add, and a
//                number stands for the row of that name.
//   heads        For each other class that holds the body, its tree, with only the modules that it
//                adds to the body.
//   parts        For a submodel, the member that gives its model_type, and the type in the tree.
//   layers, rows For a list of layers or a tensor, the config's member that gives its length.
//   ties         Ties, grouped by the configs under which they hold; see add_ties().
//   ignored      Regular expressions for the keys that from_pretrained passes over in silence.
//   defaults     Settings, of which some have other names under `aliases`.
#include "formats/models/architecture.hpp"

#include <algorithm>

#include "formats/models/saved_names/regex.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::models {
namespace {

constexpr const char* kLabelCount = "num_labels";

std::string_view architecture_table() {
  return std::ranges::find(built_in_transformers_data(), "architectures", &BuiltInFile::name)->text;
}

/// Each row of the table has one line, so only the wanted one is parsed. Null if there is none.
Json architecture_row(const std::string& name) {
  const std::string_view table = architecture_table();
  const std::string start = "\n" + dump_json(name) + ":";
  const size_t at = table.find(start);
  if (at == table.npos) return {};
  const std::string_view row = table.substr(at + start.size());
  return parse_json(row.substr(0, row.rfind('}', row.find('\n')) + 1));
}

Json row_for_config(const Json& config) {
  const std::string type = model_type_of(config);
  return parse_integer(type) ? Json() : architecture_row(type);
}

/// Null if the config has no member of that dotted name.
Json config_member(const Json& config, std::string_view name) {
  const Json* value = &config;
  for (const std::string& step : split(name, '.')) {
    if (!value->contains(step)) return {};
    value = &(*value)[step];
  }
  return *value;
}

/// The tree of a module, which the table may keep in a row of its own.
Json module_tree(const Json& node) {
  return node.is_number() ? architecture_row(node.dump()) : node;
}

StatedSize size_stated_by(const Json& config, const Json& member) {
  if (!member.is_string()) return {};
  const std::string name = member;
  const Json size = config_member(config, name);
  return size.is_number_integer() ? StatedSize{name, size.get<int64_t>()} : StatedSize();
}

/// Whether the config has the setting in any of the ways that transformers reads it.
bool states_setting(const Json& config, const std::string& name, const Json& aliases) {
  const auto has = [&](const char* member) { return !config_member(config, member).is_null(); };
  if (name == "rope_scaling") return has("rope_scaling") || has("rope_parameters");
  if (name == "rope_theta") {
    return has("rope_theta") || has("rope_parameters.rope_theta") || has("rope_scaling.rope_theta");
  }
  for (const auto& alias : aliases.items()) {
    const std::string other = alias.value();
    if (alias.key() == name && config.contains(other)) return true;
    if (other == name && config.contains(alias.key())) return true;
  }
  return config.contains(name);
}

/// Empty if the config names none. FSDP2 puts its name before that of the class which it wraps.
std::string class_named_by(const Json& config) {
  constexpr std::string_view kWrapped = "FSDP";
  const Json classes = config_member(config, "architectures");
  if (!classes.is_array() || classes.empty() || !classes[0].is_string()) return "";
  const std::string name = classes[0];
  return name.starts_with(kWrapped) ? name.substr(kWrapped.size()) : name;
}

/// 0 if the config omits the switch, 1 if it is off and 2 if it is on.
size_t state_of_switch(const Json& config, std::string_view name) {
  const Json value = config_member(config, name);
  if (!value.is_boolean()) return 0;
  return value.get<bool>() ? 2 : 1;
}

}  // namespace

std::string with_numbers_blanked(std::string_view name) {
  std::vector<std::string> steps = split(name, '.');
  for (std::string& step : steps) {
    if (!step.empty() && std::ranges::all_of(step, is_digit)) step = "#";
  }
  return join(steps, ".");
}

std::string model_type_of(const Json& config) {
  const Json type = config_member(config, "model_type");
  return type.is_string() ? type.get<std::string>() : "";
}

Json with_defaults(const Json& config) {
  const Json row = row_for_config(config);
  Json whole = config;
  if (!row.contains("defaults")) return whole;
  const Json aliases = row.value("aliases", Json::object());
  for (const auto& item : row["defaults"].items()) {
    if (!states_setting(config, item.key(), aliases)) whole[item.key()] = item.value();
  }
  return whole;
}

std::vector<std::string> classes_with_heads(const Json& config) {
  const Json row = row_for_config(config);
  if (row.is_null()) return {};
  std::vector<std::string> names;
  if (row.contains("class")) names.push_back(row["class"]);
  const Json heads = row.value("heads", Json::object());
  for (const auto& head : heads.items()) names.push_back(head.key());
  const std::string_view table = architecture_table();
  const std::string start = "\n\"" + model_type_of(config) + "/";
  for (size_t at = table.find(start); at != table.npos; at = table.find(start, at)) {
    at += start.size();
    names.emplace_back(table.substr(at, table.find('"', at) - at));
  }
  return names;
}

std::optional<Architecture> Architecture::of(const Json& config) {
  Json row = architecture_row(model_type_of(config) + "/" + class_named_by(config));
  if (row.is_null()) row = row_for_config(config);
  if (row.is_null() || !config_member(config, "auto_map").empty()) return std::nullopt;
  return Architecture(row, config);
}

Architecture::Architecture(const Json& row, const Json& config)
    : body_prefix_(row.value("body", "")),
      ignored_(row.value("ignored", std::vector<std::string>())) {
  const std::string named = class_named_by(config);
  const std::string with_head = row.value("class", "");
  const std::string bare = row.value("bare", "");
  is_bare_ = named.empty() ? with_head.empty() : named == bare;
  const Json other_head = row.value("heads", Json::object()).value(named, Json());
  knows_class_ = !named.empty() && (named == bare || named == with_head || !other_head.is_null());
  holds_body_ = named.empty() || knows_class_;

  const Json parts = row.value("parts", Json::object());
  for (const auto& part : parts.items()) {
    const Json type = config_member(config, part.value()[0].get<std::string>());
    const std::optional<std::string> name = own_name(part.key());
    if (name && !type.is_null() && type != part.value()[1]) unknown_parts_.push_back(*name + ".");
  }
  Json tree = module_tree(row["tensors"]);
  if (!other_head.is_null()) {
    Json body = module_tree(tree[body_prefix_]);
    tree = module_tree(other_head);
    if (tree.contains(body_prefix_)) body.update(module_tree(tree[body_prefix_]));
    tree[body_prefix_] = std::move(body);
  }
  add_tensors(tree, "", config);
  add_ties(row, config);
  layer_counts_ = stated_sizes(row.value("layers", Json::object()), config);
  vocabulary_rows_ = stated_sizes(row.value("rows", Json::object()), config);
  if (other_head.is_null()) return;
  const auto is_of_usual_head = [&](const auto& counted) {
    return !counted.first.starts_with(body_prefix_ + ".");
  };
  std::erase_if(layer_counts_, is_of_usual_head);
  std::erase_if(vocabulary_rows_, is_of_usual_head);
}

bool Architecture::is_in_unknown_part(std::string_view name) const {
  return std::ranges::any_of(unknown_parts_,
                             [&](const std::string& part) { return name.starts_with(part); });
}

std::optional<std::string> Architecture::own_name(const std::string& name) const {
  if (!is_bare_) return name;
  if (!name.starts_with(body_prefix_ + ".")) return std::nullopt;
  return name.substr(body_prefix_.size() + 1);
}

void Architecture::add_tensors(const Json& node, const std::string& name, const Json& config) {
  if (node.is_number()) return add_tensors(module_tree(node), name, config);
  if (const std::optional<std::string> own = own_name(name)) {
    (node.is_object() || node.is_boolean() ? modules_ : tensors_).insert(*own);
    if ((node.is_array() && !node.empty() ? node[0] : node) == kLabelCount) {
      label_rows_.insert(*own);
    }
    if (node.is_array() && !is_in_unknown_part(*own)) {
      std::vector<StatedSize>& dims = certain_tensors_[*own];
      for (const Json& member : node) dims.push_back(size_stated_by(config, member));
    }
  }
  if (!node.is_object()) return;
  for (const auto& child : node.items()) {
    add_tensors(child.value(), name.empty() ? child.key() : name + "." + child.key(), config);
  }
}

/// The name of a group has a digit for each state of the config's switch, which is 1 if the group
/// is then tied. Where there is a text_config, it has three for each state of the switch in that.
void Architecture::add_ties(const Json& row, const Json& config) {
  const size_t at_top = state_of_switch(config, "tie_word_embeddings");
  const size_t in_text = state_of_switch(config, "text_config.tie_word_embeddings");
  const Json groups = row.value("ties", Json::object());
  for (const auto& group : groups.items()) {
    const std::string& digits = group.key();
    const bool is_tied = digits[(at_top + 3 * in_text) % digits.size()] == '1';
    // Some classes tie whatever the config says, and then load a head that differs all the same.
    const bool may_differ = is_tied && at_top == 1 && digits[1] == '1';
    if (is_tied && digits[1] == '0') has_optional_ties_ = true;
    for (const auto& tie : group.value().items()) {
      const std::optional<std::string> copy = own_name(tie.key());
      const std::optional<std::string> source = own_name(tie.value());
      if (!source) continue;
      std::vector<std::string>& copies = stand_ins_[*source];
      if (!copy) continue;
      if (is_tied) copies.push_back(*copy);
      if (!has_tensor(*copy) || may_differ) continue;
      if (is_tied) {
        ties_.emplace(*copy, *source);
      } else {
        untied_.push_back(*copy);
      }
    }
  }
}

StatedSizes Architecture::stated_sizes(const Json& members, const Json& config) const {
  StatedSizes sizes;
  for (const auto& item : members.items()) {
    StatedSize size = size_stated_by(config, item.value());
    const std::optional<std::string> name = own_name(item.key());
    if (name && !size.member.empty()) sizes[*name] = std::move(size);
  }
  return sizes;
}

bool Architecture::has_tensor(std::string_view name) const {
  return tensors_.contains(with_numbers_blanked(name));
}

std::optional<std::string> Architecture::loaded_as(std::string_view key) const {
  if (has_tensor(key)) return std::string(key);
  const std::string prefix = body_prefix_ + ".";
  if (key.starts_with(prefix) && has_tensor(key.substr(prefix.size()))) {
    return std::string(key.substr(prefix.size()));
  }
  std::string longer = prefix + std::string(key);
  if (has_tensor(longer)) return longer;
  return std::nullopt;
}

bool Architecture::ignores(std::string_view name) const {
  return !has_tensor(name) && std::ranges::any_of(ignored_, [&](const std::string& pattern) {
    return saved_names::Regex(pattern).search(name).has_value();
  });
}

bool Architecture::lacks_module(std::string_view name) const {
  for (const auto& [list, count] : layer_counts_) {
    if (!name.starts_with(list + ".")) continue;
    const auto number = parse_integer(split(name.substr(list.size() + 1), '.')[0]);
    if (number && *number >= count.size) return true;
  }
  if (!knows_class_) return false;
  // The table has the optional modules only of the model itself and of its body.
  const std::vector<std::string> steps = split(with_numbers_blanked(name), '.');
  const bool is_in_body =
      steps.size() > 1 && steps[0] == body_prefix_ && !is_bare_ && modules_.contains(body_prefix_);
  const std::string outermost = is_in_body ? steps[0] + "." + steps[1] : steps[0];
  return !modules_.contains(outermost) && !tensors_.contains(outermost);
}

std::optional<std::vector<std::string>> Architecture::stand_ins(const std::string& name) const {
  const auto found = stand_ins_.find(name);
  if (found == stand_ins_.end() || ties_.contains(name) || is_in_unknown_part(name)) {
    return std::nullopt;
  }
  return found->second;
}

std::optional<std::string> Architecture::tied_to(std::string_view name) const {
  const auto found = ties_.find(name);
  if (found == ties_.end()) return std::nullopt;
  return found->second;
}

}  // namespace shardkit::models
