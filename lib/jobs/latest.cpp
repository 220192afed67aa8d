#include "shardkit/latest.hpp"

#include <algorithm>
#include <map>

#include "lib/format/registry.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/validate.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

std::string without_digits(std::string name) {
  std::erase_if(name, is_digit);
  return name;
}

/// Whether a number such as a loss, and not a step, puts two names in their order.
bool differ_first_in_a_decimal(const std::string& a, const std::string& b) {
  if (a == b) return false;
  const size_t at = std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
  size_t begin = at;
  size_t end = at;
  while (begin > 0 && is_digit(a[begin - 1])) --begin;
  while (end < a.size() && is_digit(a[end])) ++end;
  const auto is_point = [&](size_t point) {
    return point > 0 && point + 1 < a.size() && a[point] == '.' && is_digit(a[point - 1]) &&
           is_digit(a[point + 1]);
  };
  return (begin > 0 && is_point(begin - 1)) || is_point(end);
}

/// A folder that is nested more deeply than `levels_left` counts as holding something.
bool holds_no_files(const Folder& folder, int levels_left = 3) {
  return std::all_of(folder.listing().begin(), folder.listing().end(), [&](const FileInfo& item) {
    return item.is_folder && levels_left > 0 &&
           holds_no_files(folder.subfolder(item.name), levels_left - 1);
  });
}

/// Trainers save under such a name, and rename the folder once the save is complete.
bool is_temporary(const std::string& name) {
  const std::string lower = lower_case(name);
  const auto has = [&](const char* word) { return lower.find(word) != std::string::npos; };
  return has("tmp") || lower.starts_with("temp") || has("unfinished") || has("incomplete") ||
         has("partial");
}

class Run {
 public:
  Run(const std::string& path, const Runtime& runtime)
      : runtime_(runtime), store_(store_for(path, runtime)) {
    const std::optional<FileInfo> info = store_->stat(path);
    if (!info || !info->is_folder) throw_cannot_run("{}: no such folder", printable(path));
    folder_ = Folder(store_, path);
    for (const FileInfo& item : folder_.listing()) {
      if (registry().owns_file(item.name)) {
        throw_cannot_run("{} is a checkpoint; name the folder that holds the steps",
                         printable(path));
      }
      const bool is_numbered =
          !item.name.starts_with('.') && without_digits(item.name) != item.name;
      const bool may_be_checkpoint =
          item.is_folder || registry().first_with_role(item.name, FileRole::whole) != nullptr;
      if (is_numbered && may_be_checkpoint) steps_.push_back(item);
    }
    std::sort(steps_.begin(), steps_.end(),
              [](const FileInfo& a, const FileInfo& b) { return natural_less(b.name, a.name); });
  }

  LatestReport find(const LatestOptions& options) {
    LatestReport report;
    for (const FileInfo& step : steps_) {
      // A folder of logs may have a number in its name too.
      if (checkpoints_of(step).empty() && !named_like_a_step(step)) continue;
      const std::string path = folder_.path_of(step.name);
      const std::optional<Finding> damage =
          is_temporary(step.name)
              ? make_finding(Code::missing_metadata,
                             {.message = "its name marks a save that has not finished"})
              : judge(step, options.level);
      if (!damage) {
        require_newest(step);
        report.path = path;
        break;
      }
      report.passed_over.push_back({path, *damage});
      if (options.on_pass_over) options.on_pass_over(report.passed_over.back());
    }
    return report;
  }

 private:
  const std::vector<Location>& checkpoints_of(const FileInfo& step) {
    const auto [known, is_new] = found_.try_emplace(step.name);
    if (is_new) {
      known->second = step.is_folder
                          ? find_checkpoints(folder_.subfolder(step.name))
                          : std::vector{locate_file(store_, folder_.path_of(step.name), step)};
    }
    return known->second;
  }

  /// Names tell which of step-9 and step-10 is newer, but not which of step-10 and warmup-9.
  void require_newest(const FileInfo& chosen) {
    for (const FileInfo& other : steps_) {
      const bool alike = without_digits(other.name) == without_digits(chosen.name);
      if ((alike && !differ_first_in_a_decimal(chosen.name, other.name)) ||
          is_temporary(other.name) || checkpoints_of(other).empty()) {
        continue;
      }
      throw_cannot_run(
          "cannot tell whether {} or {} is newer in {}: steps must be named alike, with their "
          "number before any metric",
          quote(chosen.name), quote(other.name), printable(folder_.path()));
    }
    for (const std::string& link : store_->broken_links(folder_.path())) {
      if (without_digits(link) == without_digits(chosen.name) && natural_less(chosen.name, link)) {
        throw_cannot_run("cannot judge {}: it is a broken link", printable(folder_.path_of(link)));
      }
    }
  }

  /// A part, such as the optimizer's folder, that an earlier step has and this one has left empty.
  std::optional<Finding> find_empty_part(const FileInfo& step) {
    const auto earlier = std::find_if(steps_.begin(), steps_.end(), [&](const FileInfo& other) {
      return natural_less(other.name, step.name) && other.is_folder &&
             !checkpoints_of(other).empty();
    });
    if (!step.is_folder || earlier == steps_.end()) return std::nullopt;
    const Folder folder = folder_.subfolder(step.name);
    for (const Location& part : checkpoints_of(*earlier)) {
      const std::string name = name_of(part.path);
      const bool is_there =
          std::any_of(folder.listing().begin(), folder.listing().end(),
                      [&](const FileInfo& item) { return item.is_folder && item.name == name; });
      if (is_there && holds_no_files(folder.subfolder(name))) {
        return make_finding(Code::missing_metadata,
                            {.file = name, .message = "the folder holds no files"});
      }
    }
    return std::nullopt;
  }

  bool named_like_a_step(const FileInfo& step) {
    return std::any_of(steps_.begin(), steps_.end(), [&](const FileInfo& other) {
      return without_digits(other.name) == without_digits(step.name) &&
             !checkpoints_of(other).empty();
    });
  }

  /// The proof that the step is damaged, or nothing if it is sound.
  std::optional<Finding> judge(const FileInfo& step, ValidationLevel level) {
    const std::string path = printable(folder_.path_of(step.name));
    if (checkpoints_of(step).empty()) {
      if (holds_no_files(folder_.subfolder(step.name))) {
        return make_finding(Code::missing_metadata, {.message = "the folder holds no files"});
      }
      throw_cannot_run(
          "cannot judge {}: it holds files, but no checkpoint in a format that shardkit knows",
          path);
    }
    std::optional<Finding> doubt;
    for (const Location& location : checkpoints_of(step)) {
      const Checkpoint checkpoint = read_checkpoint({&location, 1}, runtime_);
      for (const Finding& finding :
           run_validation(checkpoint, {.level = level}, runtime_).findings) {
        if (finding.severity != Severity::error) continue;
        if (code_of(finding).proves_damage) return finding;
        doubt = finding;
      }
    }
    if (doubt) throw_cannot_run("cannot judge {}: {}", path, to_string(*doubt));
    return find_empty_part(step);
  }

  const Runtime& runtime_;
  std::shared_ptr<const Store> store_;
  Folder folder_;
  std::vector<FileInfo> steps_;  ///< Newest first.
  std::map<std::string, std::vector<Location>> found_;
};

}  // namespace

LatestReport find_latest(const std::string& run_folder, const LatestOptions& options,
                         const Resources& resources) {
  const Runtime runtime{resources};
  return Run(run_folder, runtime).find(options);
}

}  // namespace shardkit
