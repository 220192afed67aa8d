#include "formats/common/yaml.hpp"

#include <yaml.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "lib/base/errors.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// YAML also spells numbers as 500_000, +1, 1.e-5 and .5.
std::string as_json_number(std::string text) {
  if (text.starts_with('_') || text.find_first_of("0123456789") == text.npos) return text;
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  const size_t dot = text.find('.');
  if (dot == text.npos) return text;
  if (!is_digit(text[dot + 1])) {
    text.insert(dot + 1, "0");
  } else if (dot == 0) {
    text.insert(0, "0");
  }
  return text;
}

/// What a scalar without quotes stands for. Only decimal numbers are known.
Json plain_scalar(const std::string& text) {
  const auto is_one_of = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::count(words, text) > 0;
  };
  if (is_one_of({"", "~", "null", "Null", "NULL"})) return {};
  if (is_one_of({"true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"})) return true;
  if (is_one_of({"false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"})) return false;
  Json number = Json::parse(as_json_number(text), nullptr, /*allow_exceptions=*/false);
  return number.is_number() ? number : Json(text);
}

std::string yaml_text(const yaml_char_t* text) {
  return text != nullptr ? reinterpret_cast<const char*>(text) : "";
}

class YamlParser {
 public:
  explicit YamlParser(std::string_view text) {
    if (yaml_parser_initialize(&parser_) == 0) throw std::bad_alloc();
    yaml_parser_set_input_string(&parser_, reinterpret_cast<const unsigned char*>(text.data()),
                                 text.size());
  }
  YamlParser(const YamlParser&) = delete;
  YamlParser& operator=(const YamlParser&) = delete;
  ~YamlParser() {
    yaml_event_delete(&event_);
    yaml_parser_delete(&parser_);
  }

  Json document() {
    advance();
    if (advance() == YAML_STREAM_END_EVENT) return {};
    advance();
    Json root = node(0);
    advance();
    return root;
  }

 private:
  // NOLINTNEXTLINE(bugprone-exception-escape): making a null Json throws nothing.
  struct Anchored {
    Json value;
    int64_t weight = 0;
    int depth = 0;  ///< At least how deeply the value nests.
  };

  yaml_event_type_t advance() {
    yaml_event_delete(&event_);
    if (yaml_parser_parse(&parser_, &event_) != 0) return event_.type;
    const char* problem = parser_.problem != nullptr ? parser_.problem : "out of memory";
    if (parser_.error == YAML_READER_ERROR) {
      throw_damage("{} at byte {}", problem, parser_.problem_offset);
    }
    throw_damage("{} in line {}", problem, parser_.problem_mark.line + 1);
  }

  /// An alias copies its value, so a short text could otherwise fill the memory or the stack.
  void count(int64_t weight, int depth) {
    constexpr int64_t kHeaviest = 32 << 20;
    constexpr int kDeepest = 64;
    weight_ += weight;
    deepest_ = std::max(deepest_, depth);
    if (weight_ > kHeaviest || depth > kDeepest) {
      throw_damage("it is too large, or nests too deeply");
    }
  }

  /// The value that starts at the current event.
  Json node(int depth) {
    if (event_.type == YAML_ALIAS_EVENT) return alias(depth);
    constexpr int64_t kWeightOfNode = 64;
    const int64_t weight_before = weight_;
    const int deepest_before = std::exchange(deepest_, depth);
    count(kWeightOfNode, depth);
    std::string anchor;
    Json value;
    if (event_.type == YAML_SCALAR_EVENT) {
      const auto& scalar = event_.data.scalar;
      anchor = yaml_text(scalar.anchor);
      const std::string text = yaml_text(scalar.value);
      count(std::ssize(text), depth);
      value = scalar.style == YAML_PLAIN_SCALAR_STYLE ? plain_scalar(text) : Json(text);
    } else if (event_.type == YAML_SEQUENCE_START_EVENT) {
      anchor = yaml_text(event_.data.sequence_start.anchor);
      value = Json::array();
      while (advance() != YAML_SEQUENCE_END_EVENT) value.push_back(node(depth + 1));
    } else {
      anchor = yaml_text(event_.data.mapping_start.anchor);
      value = members(depth + 1);
    }
    if (!anchor.empty()) anchors_[anchor] = {value, weight_ - weight_before, deepest_ - depth};
    deepest_ = std::max(deepest_, deepest_before);
    return value;
  }

  Json alias(int depth) {
    const std::string name = yaml_text(event_.data.alias.anchor);
    const auto found = anchors_.find(name);
    if (found == anchors_.end()) {
      throw_damage("the alias {} in line {} has no anchor", quote(name),
                   event_.start_mark.line + 1);
    }
    count(found->second.weight, depth + found->second.depth);
    return found->second.value;
  }

  Json members(int depth) {
    std::vector<std::string> order;
    std::map<std::string, Json> found;
    const auto add = [&](const std::string& name, Json value, bool replaces) {
      const auto [member, is_new] = found.try_emplace(name);
      if (is_new) order.push_back(name);
      if (is_new || replaces) member->second = std::move(value);
    };
    while (advance() != YAML_MAPPING_END_EVENT) {
      const Json name = node(depth);
      advance();
      Json value = node(depth);
      if (name != "<<") {
        add(name.is_string() ? name.get<std::string>() : dump_json(name), std::move(value),
            /*replaces=*/true);
        continue;
      }
      for (const Json& merged : value.is_array() ? value : Json::array({value})) {
        for (const auto& member : json_object(merged, "what << merges")) {
          add(member.first, member.second, /*replaces=*/false);
        }
      }
    }
    Json object = Json::object();
    for (const std::string& name : order) append_member(object, name, std::move(found[name]));
    return object;
  }

  yaml_parser_t parser_{};
  yaml_event_t event_{};
  std::map<std::string, Anchored> anchors_;
  int64_t weight_ = 0;
  int deepest_ = 0;
};

void append_yaml(const Json& object, const std::string& indent, std::string& text) {
  for (const auto& [name, value] : json_object(object, "it")) {
    text += indent + name + ":";
    if (value.is_object() && !value.empty()) {
      text += "\n";
      append_yaml(value, indent + "  ", text);
      continue;
    }
    std::string spelled = dump_json(value);
    // PyYAML takes 1e-06 for a string.
    if (value.is_number_float() && spelled.find('.') == std::string::npos) {
      spelled.insert(std::min(spelled.find('e'), spelled.size()), ".0");
    }
    text += " " + spelled + "\n";
  }
}

}  // namespace

Json parse_yaml(std::string_view text) {
  return text.empty() ? Json() : YamlParser(text).document();
}

std::string dump_yaml(const Json& object) {
  std::string text;
  append_yaml(object, "", text);
  return text;
}

}  // namespace shardkit
