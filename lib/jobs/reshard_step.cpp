#include "shardkit/convert.hpp"

#include <algorithm>
#include <map>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/paths.hpp"
#include "lib/jobs/open.hpp"
#include "lib/jobs/step_writer.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/jobs/steps/matching.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

/// Whether the part is to be resharded, and not copied. Throws Error if it can be neither.
bool has_ranks(const Part& part) {
  if (part.is_one_file) return false;
  const FormatTraits traits = part.location.format->traits();
  if (traits.writes && traits.writes->sharding != Sharding::whole_tensors) return true;
  if (traits.is_locked_to_ranks) {
    throw_cannot_run(
        "{}: {} cannot be written, and a copy would fit only its old ranks; name that folder to "
        "reshard it to {}",
        printable(part.location.path), traits.title, registry().default_target().traits().title);
  }
  return false;
}

bool is_loaded_through_pointer(const Step& step) {
  // A step that is reached only through a link has no name but the link's.
  return !step.pointer_file.empty() && step.pointer_file != name_of(step.path) &&
         std::ranges::any_of(step.folder.listing(), [](const FileInfo& item) {
           return is_named_as(registry().conventions.loaded_through_pointer, item.name);
         });
}

/// The same checkpoint, whose writer leaves the folders `inner` alone.
std::shared_ptr<const StateDict> without_folders(const StateDict& state_dict,
                                                 std::vector<std::string> inner) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(state_dict);
  for (const Entry& entry : state_dict.entries()) builder.add_entry(entry);
  builder.keep_findings_of(state_dict);
  builder.origin().kind_of_file = [inner = std::move(inner),
                                   kind_of =
                                       state_dict.origin().kind_of_file](const std::string& name) {
    const bool is_inside = std::ranges::any_of(
        inner, [&](const std::string& folder) { return name.starts_with(folder); });
    return is_inside ? FileKind::own : kind_of(name);
  };
  return std::make_shared<StateDict>(std::move(builder).finish());
}

class WholeStepResharder {
 public:
  WholeStepResharder(const Step& step, const std::string& target, const ConvertOptions& options,
                     const Runtime& runtime)
      : step_(step),
        options_(options),
        runtime_(runtime),
        writer_(step, target, options, runtime) {}

  ConvertReport run() && {
    refuse_pieces(step_);
    if (is_loaded_through_pointer(step_)) writer_.put_beneath_pointer(step_.pointer_file);
    for (const Part& part : step_.parts) {
      if (has_ranks(part)) with_ranks_.push_back(&part);
    }
    if (!options_.layout.like.empty()) find_models();
    for (const Part* part : with_ranks_) add(*part);
    unmatched_.add_to(warnings_);
    if (!with_ranks_.empty() && unselected_.size() == with_ranks_.size()) {
      writer_.warn(warnings_);
      throw_cannot_run("there is nothing to write: {} has no keys, or none was selected",
                       printable(step_.path));
    }
    warn_of_copied_parts();
    writer_.warn(warnings_);
    writer_.copy_the_rest([&](const StepFile& file) {
      return std::ranges::none_of(unselected_, [&](const Part* part) {
        return file.is_in_part && std::ranges::count(part->files, file.name) > 0;
      });
    });
    return std::move(writer_).write();
  }

 private:
  /// With --like, each part takes the layout of the one that it matches.
  void find_models() {
    const std::string& path = options_.layout.like;
    const Step like = open_step_at(locate_step(store_for(path, runtime_), path), {}, runtime_);
    for (const PartPair& pair : match_parts(step_, like).pairs) {
      models_[pair.a] = pair.b->location.path;
    }
    for (const Part* part : with_ranks_) {
      if (!models_.contains(part)) {
        throw_cannot_run("{} has no part like {}", printable(path), quote(part->name));
      }
    }
  }

  void add(const Part& part) {
    const OpenPart open = open_part(step_, part, runtime_);
    if (!open.selected) {
      throw_cannot_run("cannot read {}: {}", printable(part.location.path), open.refusal);
    }
    Findings of_opening;
    for (const Finding& warning : opening_warnings(*open.selected)) of_opening.add(warning);
    unmatched_.take_from(of_opening);
    warnings_.add(of_opening);
    if (open.selected->entries().empty() && !open.selected->incomplete()) {
      unselected_.push_back(&part);
      return;
    }

    ConvertOptions options = options_;
    const FormatTraits traits = part.location.format->traits();
    if (traits.writes.value().is_kept_only_on_request) options.format = traits.name;
    if (!options.layout.like.empty()) options.layout.like = models_.at(&part);
    if (std::ranges::none_of(open.selected->entries(), is_flat) && has_flat_parameters(step_)) {
      options.repad_file.clear();
    }
    const std::vector<std::string> inner = resharded_folders_in(part);
    writer_.add(part, inner.empty() ? open.selected : without_folders(*open.selected, inner),
                part.prefix, std::move(options));
  }

  /// Relative to the part's own folder, each with a slash.
  [[nodiscard]] std::vector<std::string> resharded_folders_in(const Part& outer) const {
    std::vector<std::string> folders;
    for (const Part* part : with_ranks_) {
      if (part != &outer && part->prefix.starts_with(outer.prefix)) {
        folders.push_back(part->prefix.substr(outer.prefix.size()));
      }
    }
    return folders;
  }

  void warn_of_copied_parts() {
    std::vector<std::string> per_rank;
    std::vector<std::string> copied;
    for (const Part& part : step_.parts) {
      if (std::ranges::count(with_ranks_, &part) > 0) continue;
      copied.push_back(part.label());
      // The writer of a part speaks for the files in its own folder.
      const bool has_writer = std::ranges::any_of(
          with_ranks_, [&](const Part* other) { return part.name.starts_with(other->prefix); });
      if (part.kind == PartKind::per_rank && !(part.is_side_file && has_writer)) {
        per_rank.push_back(part.name);
      }
    }
    warnings_.warn_of_keys(Code::per_rank_state,
                           "files that belong to one rank are kept as they are, and a job with "
                           "other ranks cannot use them",
                           per_rank);
    const OpenOptions& keys = step_.options;
    const bool changes_contents = options_.dtype || !keys.include.empty() ||
                                  !keys.exclude.empty() || !keys.rename.empty() ||
                                  !keys.copy.empty() || !options_.set.empty();
    if (with_ranks_.empty() || changes_contents) {
      warnings_.warn_of_keys(Code::uncut, "parts that have no ranks are copied as they are",
                             copied);
    }
  }

  const Step& step_;
  const ConvertOptions& options_;
  const Runtime& runtime_;
  StepWriter writer_;
  std::vector<const Part*> with_ranks_;
  std::vector<const Part*> unselected_;  ///< Those of them in which the key flags leave nothing.
  std::map<const Part*, std::string> models_;
  UnmatchedOptions unmatched_;
  Findings warnings_;
};

}  // namespace

ConvertReport reshard_whole_step(const Step& step, const std::string& target,
                                 const ConvertOptions& options, const Resources& resources) {
  if (!options.format.empty()) throw_cannot_run("each part of a whole step keeps its own format");
  if (names_a_model(step.options)) {
    throw_cannot_run("with --model there is no step to keep, but only its weights; use convert");
  }
  if (step.is_one_file) {
    throw_cannot_run("{} is one file with no ranks, so keeping its format leaves nothing to change",
                     printable(step.path));
  }
  const Runtime runtime = make_runtime(resources, options.team);
  return explaining_failures(
      step, [&] { return WholeStepResharder(step, target, options, runtime).run(); });
}

}  // namespace shardkit
