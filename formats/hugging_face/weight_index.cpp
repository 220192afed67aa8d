#include "formats/hugging_face/weight_index.hpp"

#include <map>
#include <optional>

#include "formats/common/garbled_names.hpp"
#include "formats/hugging_face/file_names.hpp"
#include "lib/base/json_cursor.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/text.hpp"

namespace shardkit::hugging_face {
namespace {

using KeysByFile = std::map<std::string, KeyList>;

struct WeightIndex {
  std::optional<KeysByFile> keys_by_file;
  bool has_metadata = false;
  /// ColossalAI's index of an optimizer names the file that holds its parameter groups.
  std::string groups_file;
};

KeysByFile take_weight_map(JsonCursor& json, size_t likely_count) {
  std::vector<std::pair<std::string_view, std::string_view>> pairs;
  pairs.reserve(likely_count);
  PositionIndex by_key(likely_count);
  json.for_each_member("weight_map", [&](std::string_view key) {
    const std::string_view file = json.take_string("a file name");
    const size_t position = by_key.find_or_add(
        hash_text(key), pairs.size(), [&](size_t other) { return pairs[other].first == key; });
    if (position == pairs.size()) pairs.emplace_back(key, file);
    // No program writes a key twice. One of the two was another key, which may now go unread.
    if (pairs[position].second != file) throw_damage("{} is given twice", quote(key));
  });
  KeysByFile keys;
  // Neighbouring keys mostly lie in one file, so the file seldom needs looking up.
  auto latest = keys.end();
  for (const auto& [key, file] : pairs) {
    if (latest == keys.end() || latest->first != file) {
      latest = keys.try_emplace(std::string(file)).first;
    }
    latest->second.push_back(key);
  }
  for (auto& [file, list] : keys) list.shrink_to_fit();
  return keys;
}

void take_index_metadata(JsonCursor& json, WeightIndex& index) {
  index.has_metadata = true;
  json.for_each_member("metadata", [&](std::string_view name) {
    if (name == "param_groups" && json.peek() == '"') {
      index.groups_file = json.take_string(name);
    } else {
      json.skip_value();
    }
  });
}

WeightIndex parse_weight_index(std::string_view text) {
  constexpr size_t kUsualLineBytes = 80;  // A key and a file's name.
  WeightIndex index;
  std::string_view garbled;
  JsonCursor json(text, JsonDialect::python);
  json.for_each_member("the index", [&](std::string_view name) {
    if (name == "weight_map") {
      index.keys_by_file = take_weight_map(json, text.size() / kUsualLineBytes);
    } else if (name == "metadata" && json.peek() == '{') {
      take_index_metadata(json, index);
    } else {
      if (differs_in_one_byte(name, "metadata")) garbled = name;
      json.skip_value();
    }
  });
  json.require_end();
  if (!index.keys_by_file) throw_damage(R"("weight_map" is missing)");
  if (!index.has_metadata && !garbled.empty()) {
    throw_damage("it has {}, which is 'metadata' with a damaged byte", quote(garbled));
  }
  return index;
}

}  // namespace

std::vector<IndexFile> read_weight_index(StateDictBuilder& builder, const std::string& index_name) {
  WeightIndex index;
  read_index_file(builder, {.name = index_name, .missing_code = Code::missing_metadata},
                  [&](const auto& content) {
                    index = parse_weight_index(read_all(*content, limits::kJsonBytes));
                  });
  if (!index.keys_by_file) return {};
  // Other loaders need only the weight map, and some scripts write no more, so this proves nothing.
  if (!index.has_metadata && library_of_file(name_of(index_name)) != Library::unknown) {
    builder.report(as_warning(make_finding(
        Code::bad_metadata,
        {.file = index_name,
         .message = R"(it has no "metadata" object, without which from_pretrained fails; )"
                    "`shardkit convert --to hf` writes one"})));
  }
  const std::string& groups = index.groups_file;
  if (!groups.empty() && is_safe_path(groups) && !builder.origin().folder.open(groups)) {
    builder.report(make_finding(
        Code::missing_file,
        {.file = groups,
         .message = "the file is missing; it holds the optimizer's parameter groups"}));
  }
  std::vector<IndexFile> files;
  for (auto& [name, keys] : *index.keys_by_file) {
    files.push_back({.name = name, .listed_keys = std::move(keys)});
  }
  return files;
}

}  // namespace shardkit::hugging_face
