#include "formats/hugging_face/model_files.hpp"

#include <algorithm>
#include <set>

#include "formats/hugging_face/file_names.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/format/links.hpp"
#include "lib/format/secrets.hpp"

namespace shardkit::hugging_face {
namespace {

constexpr int64_t kLargestTextBytes = 16 * kMiB;

bool is_code(const std::string& name) { return name.ends_with(".py"); }

/// Whether the file holds settings. The strings of a vocabulary only look like names or secrets.
bool is_settings(const std::string& name) {
  return name.ends_with(".json") &&
         !matches_any(name_of(name), {"*tokenizer.json", "tekken.json", "*vocab*", "*_tokens*.json",
                                      "*.index*.json", "word_*.json", "emoji.json",
                                      "byte_maps.json", "normalizer.json", "idf.json"});
}

bool is_listed(const std::string& name) {
  if (frameworks().says(Named::exported, name) == nullptr) return false;
  // A model may have code or a config for its sampler, but "optimizer.safetensors" is state.
  return is_code(name) || is_settings(name) ||
         frameworks().says_training_state(name_of(name)) == nullptr;
}

/// Whether the file shows its folder to hold a further module or a package, as a card does not.
bool shows_a_module(const std::string& name) {
  return name_of(name) == "__init__.py" || library_of_file(name_of(name)) != Library::unknown ||
         frameworks().says(Named::config, name) != nullptr ||
         (is_listed(name) && frameworks().says(Named::model_file, name) != nullptr);
}

/// The reason why a file never comes along, whatever names it; empty if it may.
std::string_view why_private(const std::string& name) {
  if (is_hidden(name)) return "it is hidden";
  if (frameworks().says_of_any(Named::log, name) != nullptr) return "it is a log of the job";
  if (frameworks().says(Named::job_settings, name) != nullptr) return "it holds the job's settings";
  return "";
}

/// The files and folders that a model's code and configs name.
class NamedFiles {
 public:
  void read(const DataFile& file) {
    const bool is_script = is_code(file.name);
    if ((!is_script && !is_settings(file.name)) || file.content->size() > kLargestTextBytes) return;
    const std::string text = read_all(*file.content, kLargestTextBytes);
    const std::string folder = file.name.substr(0, file.name.rfind('/') + 1);
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
      end = std::min(text.find_first_of("\"'", begin), text.size());
      add_string(folder, std::string_view(text).substr(begin, end - begin), is_script);
    }
    if (!is_script) return;
    for (const std::string& line : split(text, '\n')) add_import(folder, line);
  }

  [[nodiscard]] bool has_path(const std::string& path) const { return paths_.contains(path); }
  [[nodiscard]] bool has_file(const std::string& name) const {
    // Any word of a config may happen to be a name that has no suffix.
    return name_of(name).find('.') != std::string::npos &&
           (has_path(name) || last_names_.contains(name_of(name)));
  }

 private:
  void add_string(const std::string& folder, std::string_view text, bool is_script) {
    constexpr size_t kLongestPath = 1024;
    if (text.empty() || text.size() > kLongestPath) return;
    if (text.starts_with("./")) text.remove_prefix(2);
    paths_.insert(folder + std::string(text));
    // Code puts its paths together as it runs.
    if (is_script) last_names_.insert(name_of(text));
  }

  /// "from .layers.norm import x" names "layers/norm.py".
  void add_import(const std::string& folder, std::string_view line) {
    constexpr std::string_view kFrom = "from .";
    line = without_outer_blanks(line);
    if (!line.starts_with(kFrom)) return;
    line.remove_prefix(kFrom.size());
    const std::string module = join(split(line.substr(0, line.find(' ')), '.'), "/");
    paths_.insert(folder + module + ".py");
  }

  std::set<std::string> paths_;
  std::set<std::string> last_names_;
};

class ModelFileFinder {
 public:
  explicit ModelFileFinder(const SourceFiles& files) {
    for (const auto& [name, file] : files) {
      if (const std::string_view reason = why_private(name); !reason.empty()) {
        reasons_[name] = reason;
        continue;
      }
      undecided_.push_back({&file, linked_folders_of(file)});
      if (shows_a_module(name)) module_folders_.insert(parent_of(name));
    }
  }

  std::map<std::string, std::string> run() && {
    // Each file that is taken may name more.
    for (size_t taken = 1; taken > 0;) {
      taken = std::erase_if(undecided_, [&](const Undecided& one) {
        if (!is_wanted(one.file->name) || !is_reachable(one)) return false;
        named_.read(*one.file);
        return true;
      });
    }
    for (const Undecided& one : undecided_) {
      reasons_[one.file->name] = is_reachable(one)
                                     ? "it is none of the files that a model is made of"
                                     : "it lies behind a link that leads out of the model's folder";
    }
    return std::move(reasons_);
  }

 private:
  struct Undecided {
    const DataFile* file = nullptr;
    /// The folders above it, from the outermost link that leads out of the model's folder on.
    std::vector<std::string> linked_folders;
  };

  static std::vector<std::string> linked_folders_of(const DataFile& file) {
    const std::string_view path = file.content->path();
    if (parent_of(file.name) == "." || !path.ends_with("/" + file.name)) return {};
    const std::vector<OutsideLink> links = outside_links(
        std::string(path.substr(0, path.size() - file.name.size())), parent_of(file.name));
    std::vector<std::string> folders;
    for (std::string folder = parent_of(file.name);
         !links.empty() && folder != "." && folder.size() >= links[0].name.size();
         folder = parent_of(folder)) {
      folders.push_back(folder);
    }
    return folders;
  }

  [[nodiscard]] bool is_wanted(const std::string& name) const {
    const std::string folder = parent_of(name);
    const bool is_in_model = folder == "." || module_folders_.contains(folder) ||
                             frameworks().says(Named::exported_folder, folder) != nullptr;
    return (is_in_model && is_listed(name)) || named_.has_file(name);
  }

  /// A link may lead anywhere, so the contents of a folder behind one do not speak for it.
  [[nodiscard]] bool is_reachable(const Undecided& one) const {
    return named_.has_path(one.file->name) ||
           std::ranges::all_of(one.linked_folders, [&](const std::string& folder) {
             return named_.has_path(folder) ||
                    frameworks().says(Named::exported_folder, folder) != nullptr;
           });
  }

  std::vector<Undecided> undecided_;
  std::set<std::string> module_folders_;
  NamedFiles named_;
  std::map<std::string, std::string> reasons_;
};

/// Other contents for a stored file. Its copy gets no wider permissions than the file has.
class EditedFile final : public Readable {
 public:
  EditedFile(std::string_view path, std::string bytes) : path_(path), bytes_(std::move(bytes)) {}

  [[nodiscard]] int64_t size() const override { return bytes_.size(); }
  [[nodiscard]] std::string_view path() const override { return path_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    bytes_.read(offset, into);
  }

  std::string path_;
  MemoryBytes bytes_;
};

}  // namespace

std::map<std::string, std::string> find_foreign_files(const SourceFiles& files) {
  return ModelFileFinder(files).run();
}

std::vector<std::string> remove_secrets_from(DataFile& file) {
  if (!is_settings(file.name) || file.content->size() > kLargestTextBytes) return {};
  std::string text = read_all(*file.content, kLargestTextBytes);
  std::vector<std::string> keys = remove_secrets(text);
  if (!keys.empty()) {
    file.content = std::make_shared<EditedFile>(file.content->path(), std::move(text));
  }
  return keys;
}

}  // namespace shardkit::hugging_face
