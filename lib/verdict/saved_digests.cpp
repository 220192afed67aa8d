#include "lib/verdict/saved_digests.hpp"

#include <algorithm>
#include <filesystem>

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/base/utf16.hpp"
#include "lib/io/file.hpp"

namespace shardkit {
namespace {

std::string as_utf8(std::string text) {
  return starts_as_utf16(text) ? utf16_to_utf8(text) : std::move(text);
}

bool starts_as_json_object(const std::string& head) {
  const std::string text = as_utf8(head);
  // A binary file may start with a brace too, but zeros soon follow it.
  return without_outer_blanks(without_byte_order_mark(text)).starts_with('{') &&
         text.find('\0') == std::string::npos;
}

/// The text at `path`, if it may be a document that `inspect` printed.
std::optional<std::string> read_text_of_inspection(const std::string& path,
                                                   const Runtime& runtime) {
  constexpr int64_t kHeadBytes = 64;
  std::error_code ignored;
  // No checkpoint can be read from a pipe, as in `diff <(ssh HOST shardkit inspect ...) copy`.
  if (std::filesystem::is_fifo(path, ignored)) return as_utf8(read_text_file(path));
  // On an object store each look costs a request.
  if (is_s3_url(path) && !path.ends_with(".json")) return std::nullopt;
  const std::shared_ptr<const Store> store = store_for(path, runtime);
  const std::optional<FileInfo> info = store->stat(path);
  if (!info || info->is_folder) return std::nullopt;
  if (!starts_as_json_object(store->read_head(path, kHeadBytes).value_or(""))) return std::nullopt;
  const std::shared_ptr<const Readable> content = store->open(path);
  if (!content) throw_vanished(path);
  std::string text = as_utf8(read_all(*content, limits::kJsonBytes));
  // A plan file has neither name, and so is not parsed twice.
  const bool has_a_name_of_ours =
      text.find("\"tensors\"") != std::string::npos || text.find("\"error\"") != std::string::npos;
  return has_a_name_of_ours ? std::optional(std::move(text)) : std::nullopt;
}

const std::string& text_under(const Json& object, const char* name) {
  return json_string(json_member(object, name), quote(name));
}

const Json::array_t& list_under(const Json& object, const char* name) {
  return json_array(json_member(object, name), quote(name));
}

bool is_set_in(const Json& object, const char* name) {
  return object.contains(name) && json_boolean(object[name], quote(name));
}

std::string read_digest(const Json& value) {
  constexpr size_t kDigits = 64;
  const std::string& digest = json_string(value, "a digest");
  if (digest.size() != kDigits || digest.find_first_not_of("0123456789abcdef") != digest.npos) {
    throw_invalid("{} is no SHA-256", quote(shorten(digest, 2 * kDigits)));
  }
  return digest;
}

EntrySummary read_digests(const Json& item) {
  EntrySummary summary;
  if (item.contains("sha256")) summary.sha256 = read_digest(item["sha256"]);
  if (item.contains("further_sha256")) {
    for (const auto& [name, digest] : json_object(item["further_sha256"], "'further_sha256'")) {
      summary.further_sha256[name] = read_digest(digest);
    }
  }
  return summary;
}

EntryInfo read_entry_info(const Json& item, bool is_tensor) {
  EntryInfo info{.key = text_under(item, "key"), .is_tensor = is_tensor};
  if (!is_tensor) return info;
  const std::optional<DType> dtype = find_dtype(text_under(item, "dtype"));
  if (!dtype) throw_invalid("{} has a dtype that is unknown to this shardkit", quote(info.key));
  info.dtype = *dtype;
  info.shape = json_counts(json_member(item, "shape"), "'shape'");
  if (!has_sane_size(info)) throw_invalid("{} has a shape past the limits", quote(info.key));
  return info;
}

SavedValue read_saved_value(const Json& item) {
  SavedValue value{.summary = read_digests(item)};
  if (item.contains("repr")) value.preview = text_under(item, "repr");
  if (!item.contains("items")) return value;
  std::vector<ItemSummary>& items = value.summary.items.emplace();
  for (const Json& inner : list_under(item, "items")) {
    items.push_back({read_entry_info(inner, inner.contains("dtype")), read_digests(inner)});
  }
  return value;
}

OtherFile read_other_file(const Json& item) {
  OtherFile file{.name = text_under(item, "name"),
                 .reason = text_under(item, "reason"),
                 .bytes = json_count(json_member(item, "bytes"), "'bytes'"),
                 .sha256 = read_digest(json_member(item, "sha256"))};
  if (item.contains("part")) file.part = text_under(item, "part");
  // A role of a later release counts as `unread`, so that the file's bytes must be equal.
  file.role = OtherFileRole::unread;
  for (const OtherFileRole role :
       {OtherFileRole::side, OtherFileRole::per_rank, OtherFileRole::second_copy,
        OtherFileRole::working_copy, OtherFileRole::part}) {
    if (text_under(item, "role") == to_string(role)) file.role = role;
  }
  return file;
}

std::vector<KeylessValue> read_keyless_values(const Json& part) {
  std::vector<KeylessValue> values;
  if (!part.contains("keyless")) return values;
  for (const Json& item : list_under(part, "keyless")) {
    const int64_t rank = json_count(json_member(item, "rank"), "'rank'");
    KeylessValue value{.key = text_under(item, "key"),
                       .rank = static_cast<int>(std::min<int64_t>(rank, limits::kRanks)),
                       .file = text_under(item, "file")};
    if (item.contains("sha256")) value.sha256 = read_digest(item["sha256"]);
    // A kind of a later release counts as `state`, so that the other side must have the value.
    for (const KeylessKind kind : {KeylessKind::setting, KeylessKind::copy, KeylessKind::attributes,
                                   KeylessKind::without_layout}) {
      if (text_under(item, "kind") == to_string(kind)) value.kind = kind;
    }
    values.push_back(std::move(value));
  }
  return values;
}

class DigestsReader {
 public:
  DigestsReader(const Json& root, const std::string& path) : root_(root), saved_{.path = path} {}

  SavedDigests read(OpenOptions options) && {
    read_files();
    require_digests();
    if (root_.contains("selection")) {
      for (const Json& glob : list_under(root_["selection"], "include")) {
        saved_.include.push_back(json_string(glob, "a glob"));
      }
      for (const Json& glob : list_under(root_["selection"], "exclude")) {
        saved_.exclude.push_back(json_string(glob, "a glob"));
      }
    }
    step_.path = saved_.path;
    if (root_.contains("parts")) {
      for (const Json& item : list_under(root_, "parts")) read_part(item);
    }
    if (step_.parts.empty()) {
      read_part({{"name", "."}, {"path", text_under(root_, "path")}, {"main", true}});
    }

    // These options compute new tensors, which takes values. They apply to the other side alone.
    options.flat_params.clear();
    options.model.clear();
    options.mapping.clear();
    saved_.checkpoint =
        std::make_unique<Checkpoint>(std::move(step_), options, Runtime{options.resources});
    return std::move(saved_);
  }

 private:
  void read_files() {
    if (root_.contains("other_files")) {
      std::vector<OtherFile>& files = saved_.other_files.emplace();
      for (const Json& item : list_under(root_, "other_files")) {
        files.push_back(read_other_file(item));
      }
    } else if (root_.contains("warnings")) {
      for (const Json& item : list_under(root_, "warnings")) {
        if (has_code({.code = text_under(item, "code")}, Code::unread) &&
            json_member(item, "file").is_string()) {
          saved_.uncovered_files.push_back(text_under(item, "file"));
        }
      }
    }
  }

  void require_digests() const {
    const auto has_digest = [](const Json& item) { return item.contains("sha256"); };
    const Json::array_t& tensors = list_under(root_, "tensors");
    if (saved_.other_files || std::ranges::any_of(tensors, has_digest)) return;
    // In a document of release 0.2, which names no framework, only tensors show the flag.
    if (tensors.empty() && !root_.contains("framework")) return;
    throw_invalid("it was made without --digest; save `shardkit inspect CKPT --digest --json`");
  }

  void read_part(const Json& item) {
    Part part{.name = text_under(item, "name"), .location = {.path = text_under(item, "path")}};
    if (saved_.values_by_part.contains(part.name)) {
      throw_invalid("it lists the part {} twice", quote(part.name));
    }
    SavedDigests::Values& values = saved_.values_by_part[part.name];
    // In release 0.2 `main` meant another thing, and the path tells whose the entries are.
    const bool holds_weights = saved_.other_files ? is_set_in(item, "main")
                                                  : part.location.path == text_under(root_, "path");
    describe_part(item, holds_weights, part);
    if (holds_weights) step_.found_at = part.location.path;
    if (part.name == ".") step_.path = part.location.path;

    if (holds_weights && item.contains("tensors")) require_same_digests(item);
    if (holds_weights || item.contains("tensors")) {
      part.state_dict =
          read_entries(holds_weights ? root_ : item, read_keyless_values(item), values);
    } else {
      part.refusal = "the document has no digests of its entries";
    }
    step_.parts.push_back(std::move(part));
  }

  /// Gives the part what matching it takes. As in an inventory, the profiles judge its name.
  void describe_part(const Json& item, bool holds_weights, Part& part) const {
    if (item.contains("format")) part.format = text_under(item, "format");
    if (item.contains("world_size") && !item["world_size"].is_null()) {
      part.world_size = static_cast<int>(
          std::min<int64_t>(json_count(item["world_size"], "'world_size'"), limits::kRanks));
    }
    if (item.contains("prefix")) part.prefix = text_under(item, "prefix");
    if (holds_weights) return;
    if (frameworks().says_of_any(Named::optimizer, part.name) != nullptr) {
      part.role = PartRole::optimizer;
    } else if (frameworks().says_training_state(part.name) != nullptr) {
      part.role = PartRole::training_state;
    } else {
      part.role = PartRole::further;
    }
    if (is_set_in(item, "piece")) {
      part.kind = PartKind::piece;
    } else if (frameworks().rank_of_file(part.name)) {
      part.kind = PartKind::per_rank;
    }
  }

  /// The entries of the part with the weights are listed twice, and only one list is read.
  void require_same_digests(const Json& part) const {
    const auto agree = [](const Json& a, const Json& b) {
      return text_under(a, "key") == text_under(b, "key") &&
             a.value("sha256", Json()) == b.value("sha256", Json());
    };
    for (const char* name : {"tensors", "objects"}) {
      if (std::ranges::equal(list_under(root_, name), list_under(part, name), agree)) continue;
      throw_invalid("its {} differ from those of its part {}, so it was edited or damaged",
                    quote(name), quote(text_under(part, "name")));
    }
  }

  [[nodiscard]] std::shared_ptr<const StateDict> read_entries(const Json& holder,
                                                              std::vector<KeylessValue> keyless,
                                                              SavedDigests::Values& values) const {
    StateDictBuilder builder(
        {.path = saved_.path, .keyless_values = std::move(keyless), .has_data = false});
    for (const bool is_tensor : {true, false}) {
      for (const Json& item : list_under(holder, is_tensor ? "tensors" : "objects")) {
        Entry entry(read_entry_info(item, is_tensor));
        if (!values.try_emplace(entry.key, read_saved_value(item)).second) {
          throw_invalid("it lists the key {} twice", quote(entry.key));
        }
        builder.add_entry(std::move(entry));
      }
    }
    return std::make_shared<StateDict>(std::move(builder).finish());
  }

  const Json& root_;
  SavedDigests saved_;
  Inventory step_;
};

}  // namespace

std::shared_ptr<const SavedDigests> read_saved_digests(const std::string& path,
                                                       const OpenOptions& options) {
  try {
    const std::optional<std::string> text =
        read_text_of_inspection(path, Runtime{options.resources});
    if (!text) return nullptr;
    const Json root = parse_json(*text);
    if (root.contains("error")) {
      throw_invalid("the command that printed it failed: {}",
                    printable(text_under(root["error"], "message")));
    }
    if (!root.contains("tensors")) return nullptr;
    return std::make_shared<SavedDigests>(DigestsReader(root, path).read(options));
  } catch (const Fault& fault) {
    // A fault of the document proves nothing about either checkpoint.
    throw_cannot_run("cannot use {} as saved digests: {}", printable(path), fault.what());
  }
}

}  // namespace shardkit
