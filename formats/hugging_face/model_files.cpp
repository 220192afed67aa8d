#include "formats/hugging_face/model_files.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/further_weights.hpp"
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

bool is_listed(const std::string& name) {
  if (frameworks().says(Named::exported, name) == nullptr) return false;
  // A model may have code or a config for its sampler, but "optimizer.safetensors" is state.
  return is_code(name) || is_settings(name) ||
         (frameworks().says_training_state(name_of(name)) == nullptr &&
          frameworks().says(Named::by_product, name) == nullptr);
}

/// Whether the file shows its folder to hold a further module or a package, as a card does not.
bool shows_a_module(const std::string& name) {
  return name_of(name) == "__init__.py" || library_of_file(name_of(name)) != Library::unknown ||
         frameworks().says(Named::config, name) != nullptr ||
         (is_listed(name) && frameworks().says(Named::model_file, name) != nullptr);
}

constexpr std::string_view kSettings = "it holds the job's settings";

/// The reason why a file never comes along, whatever names it; empty if it may.
std::string_view why_private(const std::string& name) {
  if (is_hidden(name)) return "it is hidden";
  if (frameworks().says_of_any(Named::log, name) != nullptr) return "it is a log of the job";
  // A model may import code of any name.
  if (is_code(name)) return "";
  if (frameworks().says(Named::job_settings, name) != nullptr) return kSettings;
  if (frameworks().says(Named::data_set, name) != nullptr) return "it holds the job's data";
  return !has_name_of_weights(name) && is_file_of_secrets(name) ? "it is named as a secret" : "";
}

/// The reason why code stays behind unless the model loads it; empty if it comes along anyway.
std::string_view why_jobs_script(const DataFile& file) {
  if (!is_code(file.name)) return "";
  if (frameworks().says(Named::job_settings, file.name) != nullptr) return kSettings;
  return spells_out_secret(text_of(file)) ? "it has a secret, and the model does not load it" : "";
}

/// The files and folders that a model's code and configs name.
class NamedFiles {
 public:
  void read(const DataFile& file) {
    const bool is_script = is_code(file.name);
    if (!is_script && !is_settings(file.name)) return;
    const std::string text = text_of(file);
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
    // A config names its code by a class in it, as in "modeling_x.XModel".
    if (const size_t dot = text.rfind('.');
        !is_script && dot < text.size() - 1 &&
        std::isupper(static_cast<unsigned char>(text[dot + 1])) != 0) {
      paths_.insert(folder + std::string(text.substr(0, dot)) + ".py");
    }
    // Code puts its paths together as it runs.
    if (is_script) last_names_.insert(name_of(text));
  }

  /// "from .layers.norm import x" names "layers/norm.py", and "from . import x" names "x.py".
  void add_import(const std::string& folder, std::string_view line) {
    const std::vector<std::string> words = split(without_outer_blanks(line), ' ');
    if (words.size() < 4 || words[0] != "from" || !words[1].starts_with('.')) return;
    const std::string module = join(split(words[1].substr(1), '.'), "/");
    paths_.insert(folder + module + ".py");
    for (const std::string& name : std::span(words).subspan(3)) {
      paths_.insert(folder + (module.empty() ? "" : module + "/") + name.substr(0, name.find(',')) +
                    ".py");
    }
  }

  std::set<std::string> paths_;
  std::set<std::string> last_names_;
};

class ModelFileFinder {
 public:
  ModelFileFinder(const StateDict& model, const SourceFiles& files) : further_weights_(model) {
    for (const auto& [name, file] : files) {
      if (const std::string_view reason = why_private(name); !reason.empty()) {
        foreign_[name] = {reason};
        continue;
      }
      undecided_.push_back({&file, linked_folders_of(file), why_jobs_script(file)});
      if (shows_a_module(name)) module_folders_.insert(parent_of(name));
    }
  }

  std::map<std::string, ForeignFile> run() && {
    // Each file that is taken may name more.
    for (size_t taken = 1; taken > 0;) {
      taken = std::erase_if(undecided_, [&](const Undecided& one) {
        if (!is_wanted(one) || !is_reachable(one)) return false;
        take(*one.file);
        return true;
      });
    }
    for (const Undecided& one : undecided_) {
      if (!is_reachable(one)) {
        foreign_[one.file->name] = {"it lies behind a link that leads out of the model's folder"};
      } else if (!one.why_jobs_script.empty()) {
        foreign_[one.file->name] = {one.why_jobs_script};
      } else {
        judge_by_contents(*one.file);
      }
    }
    return std::move(foreign_);
  }

 private:
  struct Undecided {
    const DataFile* file = nullptr;
    /// The folders above it, from the outermost link that leads out of the model's folder on.
    std::vector<std::string> linked_folders;
    std::string_view why_jobs_script;
  };

  /// Takes a file whose name shows that the model needs it, unless that would leak something.
  void take(const DataFile& file) {
    if (has_name_of_weights(file.name)) {
      if (!further_weights_.look_into(file).has_secret) return;
      foreign_[file.name] = {"it has a secret, and must be saved again without that",
                             Code::unplaced};
    } else if (is_stray_link(file)) {
      foreign_[file.name] = {"it is a link out of the model's folder to a file of another kind",
                             Code::outside_link};
    } else {
      named_.read(file);
    }
  }

  /// Takes a file that nothing names if it is a further module.
  void judge_by_contents(const DataFile& file) {
    const std::string& name = file.name;
    const bool is_jobs = frameworks().says(Named::by_product, name) != nullptr ||
                         frameworks().rank_of_file(name) ||
                         frameworks().says_training_state(name) != nullptr ||
                         frameworks().says_of_any(Named::data_set, name) != nullptr;
    const WeightsContents contents = has_name_of_weights(name) && !is_jobs
                                         ? further_weights_.look_into(file)
                                         : WeightsContents{.may_have_weights = false};
    if (contents.is_further_module && is_in_model(name) && !is_stray_link(file)) return;
    foreign_[name] = contents.may_have_weights
                         ? ForeignFile{"it may hold other weights", Code::dropped}
                         : ForeignFile{"it is none of the files that a model is made of"};
  }

  /// The model's folder, with a slash at its end; empty if the file's path does not show it.
  static std::string top_of(const DataFile& file) {
    const std::string_view path = file.content->path();
    if (!path.ends_with("/" + file.name)) return "";
    return std::string(path.substr(0, path.size() - file.name.size()));
  }

  static std::vector<OutsideLink> links_out_of(const std::string& top, const std::string& name) {
    if (is_s3_url(top)) return {};
    return outside_links(*make_local_store(system_posix()), top, name);
  }

  static bool is_stray_link(const DataFile& file) {
    const std::string top = top_of(file);
    // The config has been read as a model's already.
    if (top.empty() || file.name == kModelConfig) return false;
    const std::vector<OutsideLink> links = links_out_of(top, file.name);
    return !links.empty() && links.back().name == file.name && !leads_to_its_like(links.back());
  }

  static std::vector<std::string> linked_folders_of(const DataFile& file) {
    const std::string top = top_of(file);
    if (top.empty() || parent_of(file.name) == ".") return {};
    const std::vector<OutsideLink> links = links_out_of(top, parent_of(file.name));
    std::vector<std::string> folders;
    for (std::string folder = parent_of(file.name);
         !links.empty() && folder != "." && folder.size() >= links[0].name.size();
         folder = parent_of(folder)) {
      folders.push_back(folder);
    }
    return folders;
  }

  [[nodiscard]] bool is_in_model(const std::string& name) const {
    const std::string folder = parent_of(name);
    return folder == "." || module_folders_.contains(folder) ||
           frameworks().says(Named::exported_folder, folder) != nullptr;
  }

  [[nodiscard]] bool is_wanted(const Undecided& one) const {
    const std::string& name = one.file->name;
    return (is_in_model(name) && is_listed(name) && one.why_jobs_script.empty()) ||
           named_.has_file(name);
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
  FurtherWeights further_weights_;
  std::map<std::string, ForeignFile> foreign_;
};

}  // namespace

bool is_settings(const std::string& name) {
  return name.ends_with(".json") &&
         !matches_any(name_of(name), {"*tokenizer.json", "tekken.json", "*vocab*", "*_tokens*.json",
                                      "*.index*.json", "word_*.json", "emoji.json",
                                      "byte_maps.json", "normalizer.json", "idf.json"});
}

std::string text_of(const DataFile& file) {
  return file.content->size() > kLargestTextBytes ? "" : read_all(*file.content, kLargestTextBytes);
}

std::map<std::string, ForeignFile> find_foreign_files(const StateDict& model,
                                                      const SourceFiles& files) {
  return ModelFileFinder(model, files).run();
}

}  // namespace shardkit::hugging_face
