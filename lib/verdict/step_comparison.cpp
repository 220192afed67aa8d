#include "lib/verdict/step_comparison.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/master_weights.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/format/registry.hpp"
#include "lib/verdict/file_comparison.hpp"
#include "lib/verdict/keyless_values.hpp"
#include "lib/verdict/matching_form.hpp"
#include "lib/verdict/other_files.hpp"

namespace shardkit {
namespace {

std::vector<std::string> labels_of_parts(const std::vector<const Part*>& parts) {
  std::vector<std::string> labels;
  for (const Part* part : parts) labels.push_back(part->label());
  return labels;
}

/// The steps that lie beside this one, if a run's pointer led to it.
std::vector<std::string> other_steps_of_run(const Inventory& step) {
  std::vector<std::string> names;
  if (!step.run) return names;
  const Folder& run = step.run->folder;
  const Name pointed(step.run->pointers.at(0).step.value().name);
  for (const FileInfo& item : run.listing()) {
    if (item.name != pointed.text() && Name(item.name).series() == pointed.series()) {
      names.push_back(item.name);
    }
  }
  return names;
}

class StepComparison {
 public:
  StepComparison(const ComparedStep& a, const ComparedStep& b, const CompareOptions& options,
                 const Runtime& runtime)
      : a_{a, DifferenceKind::removed},
        b_{b, DifferenceKind::added},
        options_(options),
        runtime_(runtime),
        sees_models_(names_a_model(a.checkpoint().options()) ||
                     names_a_model(b.checkpoint().options())) {}

  DiffReport run() && {
    const PartMatch match = match_the_parts();
    for (const PartPair& pair : match.pairs) compare_pair(pair);
    a_.lone_parts = match.only_in_a;
    b_.lone_parts = match.only_in_b;
    if (!sees_models_) {
      compare_other_files(a_, b_, match.pairs, equal_parts_, options_, runtime_, result_);
    }
    for (ComparisonSide* side : {&a_, &b_}) {
      report_lone_parts(*side, side == &a_ ? b_ : a_);
      report_what_is_uncovered(*side);
    }
    unmatched_.report(result_.warnings);
    if (result_.report.differences.empty()) require_proof(match);
    for (const std::string& gap : result_.unproven) result_.warn_of_missing(gap);
    result_.report.warnings = result_.warnings.listed();
    result_.report.changed_ranks.assign(changed_ranks_.begin(), changed_ranks_.end());
    return std::move(result_.report);
  }

 private:
  [[nodiscard]] PartMatch match_the_parts() {
    const Checkpoint& a = a_.step.checkpoint();
    const Checkpoint& b = b_.step.checkpoint();
    if (sees_models_) return {.pairs = {{&a.weights(), &b.weights()}}};
    PartMatch match = match_parts(a.inventory(), b.inventory());
    if (leaves_weights_out(match)) pair_weights(match);
    for (const CountMismatch& mismatch : match.mismatches) {
      if (mismatch.kind == PartKind::piece) {
        result_.report.differences.push_back(
            {.key = mismatch.series,
             .kind = DifferenceKind::layout,
             .message = fmt::format("{} -> {} model-parallel pieces", mismatch.in_a, mismatch.in_b),
             .part = mismatch.series});
      } else {
        pair_common_ranks(mismatch, match);
      }
    }
    if (match.pairs.empty() && result_.report.differences.empty()) throw_no_match(match);
    return match;
  }

  /// Whether both sides have weights and no pair does. A comparison of only the schedulers, say,
  /// must not pass for one of the models.
  static bool leaves_weights_out(const PartMatch& match) {
    return std::ranges::any_of(match.only_in_a, &Part::may_hold_weights) &&
           std::ranges::any_of(match.only_in_b, &Part::may_hold_weights) &&
           std::ranges::none_of(match.pairs,
                                [](const PartPair& pair) { return pair.a->may_hold_weights(); });
  }

  /// Pairs the parts that hold the weights if they share a key, since an export has its source's
  /// keys under another part's name.
  void pair_weights(PartMatch& match) const {
    const auto weights_of = [](const Checkpoint& step) {
      return step.joined_part() != nullptr ? step.joined_part() : step.find_weights();
    };
    const PartPair pair{weights_of(a_.step.checkpoint()), weights_of(b_.step.checkpoint())};
    if (pair.a == nullptr || pair.b == nullptr) throw_no_match(match);
    const PartView a = a_.step.checkpoint().readable_view(*pair.a);
    const PartView b = b_.step.checkpoint().readable_view(*pair.b);
    const auto is_in_b = [&](const Entry& entry) { return b.shown->find(entry.key) != nullptr; };
    if (std::ranges::none_of(a.shown->entries(), is_in_b)) throw_no_match(match);
    match.pairs.insert(match.pairs.begin(), pair);
    erase_covered(match.only_in_a, *pair.a, a);
    erase_covered(match.only_in_b, *pair.b, b);
  }

  /// Pieces that hold more than the joined weights are still parts that the other side lacks.
  static void erase_covered(std::vector<const Part*>& lone, const Part& paired,
                            const PartView& view) {
    std::set<const Part*> covered{&paired};
    if (view.unjoined_state.empty() && view.losses.listed().empty()) {
      covered.insert(paired.pieces.begin(), paired.pieces.end());
    }
    std::erase_if(lone, [&](const Part* part) { return covered.contains(part); });
  }

  /// Pairs the files of the ranks that both sides have. The others are lone parts, unless each side
  /// has the training state of just as many ranks as its own job had.
  void pair_common_ranks(const CountMismatch& mismatch, PartMatch& match) {
    const PartMatch of_ranks = match_ranks(mismatch);
    match.pairs.insert(match.pairs.end(), of_ranks.pairs.begin(), of_ranks.pairs.end());
    if (mismatch.of_a[0]->role == PartRole::training_state &&
        a_.step.inventory().world_size() == std::ssize(mismatch.of_a) &&
        b_.step.inventory().world_size() == std::ssize(mismatch.of_b)) {
      result_.warn_of_further_ranks(labels_of_parts(of_ranks.only_in_a));
      result_.warn_of_further_ranks(labels_of_parts(of_ranks.only_in_b));
      return;
    }
    std::ranges::copy(of_ranks.only_in_a, std::back_inserter(match.only_in_a));
    std::ranges::copy(of_ranks.only_in_b, std::back_inserter(match.only_in_b));
  }

  [[noreturn]] void throw_no_match(const PartMatch& match) const {
    throw_cannot_run(
        "no parts match for the weights: only {} has {}, and only {} has {}; name one part of each",
        a_.step.label(), summarize_keys(labels_of_parts(match.only_in_a)), b_.step.label(),
        summarize_keys(labels_of_parts(match.only_in_b)));
  }

  /// Saved digests hold no values to make another form of.
  [[nodiscard]] std::optional<PartView> in_form_of_other(const ComparisonSide& side,
                                                         const Part& part,
                                                         const ComparisonSide& other,
                                                         const Part& match) const {
    if (sees_models_ || side.step.saved() != nullptr) return std::nullopt;
    return view_in_form_of(side.step.checkpoint(), part, other.step.checkpoint().view(match),
                           runtime_);
  }

  /// Shows a part, and notes the files that it has beyond its entries. The key flags are judged by
  /// what they match in the form that is compared.
  PartView open(ComparisonSide& side, const Part& part, const std::optional<PartView>& in_form) {
    PartView view = side.step.checkpoint().view(part);
    const std::vector<OtherFile> files = side.step.files_beyond_entries(part, view);
    side.files.insert(side.files.end(), files.begin(), files.end());
    if (!view.shown) {
      if (files.empty() && side.step.saved() == nullptr) throw Error(cannot_read(part, view));
      return view;
    }
    warn_of_opening(in_form.value_or(view), unmatched_, result_.warnings);
    for (const IndexFinding& found : view.shown->findings()) {
      const bool is_left_to_files =
          !sees_models_ && std::ranges::count(files, found.finding.message, &OtherFile::reason) > 0;
      if (tells_of_missing_values(found.finding) && !is_left_to_files) {
        result_.warnings.add(found.finding);
      }
    }
    return view;
  }

  /// Whether saved digests list the part and tell nothing of it. That leaves a gap in the proof,
  /// unless the globs select nothing of its match on the other side.
  static bool note_if_without_digests(ComparisonSide& side, const Part& part,
                                      const PartView& of_match) {
    if (side.step.saved() == nullptr || !part.refusal ||
        !side.step.files_beyond_entries(part, {}).empty()) {
      return false;
    }
    if (!side.step.selects_keys() || !of_match.shown || !of_match.shown->entries().empty()) {
      side.parts_without_digests.push_back(part.name);
    }
    return true;
  }

  void compare_pair(const PartPair& pair) {
    const std::optional<PartView> a_in_form = in_form_of_other(a_, *pair.a, b_, *pair.b);
    const std::optional<PartView> b_in_form = in_form_of_other(b_, *pair.b, a_, *pair.a);
    const PartView a = open(a_, *pair.a, a_in_form);
    const PartView b = open(b_, *pair.b, b_in_form);
    const bool a_lacks_digests = note_if_without_digests(a_, *pair.a, b);
    if (note_if_without_digests(b_, *pair.b, a) || a_lacks_digests) return;
    // Two parts that cannot be read are compared as files.
    if (!a.shown && !b.shown && !sees_models_) return;
    if (!a.shown) throw Error(cannot_read(*pair.a, a));
    if (!b.shown) throw Error(cannot_read(*pair.b, b));

    DiffReport of_part = compare_entries(pair, a_in_form.value_or(a), b_in_form.value_or(b));
    if (options_.values && !sees_models_ && a_.step.lists_files() && b_.step.lists_files()) {
      compare_keyless_values({a_, *pair.a, keyless_values_of(a_.step.checkpoint(), a)},
                             {b_, *pair.b, keyless_values_of(b_.step.checkpoint(), b)},
                             options_.allow_partial, of_part, result_);
      warn_of_lost_working_copies(a, b_);
      warn_of_lost_working_copies(b, a_);
    }
    if (of_part.empty() && !options_.tolerance) equal_parts_.push_back(pair);
    for (Difference& difference : of_part.differences) {
      difference.part = pair.a->name;
      result_.report.differences.push_back(std::move(difference));
    }
    for (const std::string& file : of_part.stale_files) {
      result_.report.stale_files.push_back(pair.b->prefix + file);
    }
    changed_ranks_.insert(of_part.changed_ranks.begin(), of_part.changed_ranks.end());
    result_.report.change += of_part.change;
    result_.report.moved_bytes += of_part.moved_bytes;
    result_.report.compared_keys += of_part.compared_keys;
    ++result_.report.compared_parts;
  }

  /// Working weights that the other side lacks are no loss as long as they follow from the masters.
  void warn_of_lost_working_copies(const PartView& view, const ComparisonSide& other) {
    if (view.shown->entries().size() < view.stored->entries().size() ||
        std::ranges::count(other.files, OtherFileRole::working_copy, &OtherFile::role) > 0) {
      return;
    }
    const SaveCheck check = check_master_weights(*view.stored, Comparing::samples_first, runtime_);
    for (const Finding& finding : check.findings.listed()) {
      result_.warnings.add(as_warning(finding));
    }
  }

  DiffReport compare_entries(const PartPair& pair, const PartView& a, const PartView& b) {
    if (a_.step.saved() == nullptr && b_.step.saved() == nullptr) {
      return run_comparison(*a.shown, *b.shown, options_, runtime_);
    }
    std::vector<std::string> keys;
    DiffReport of_part = compare_digests(a_.step.digest_side(*pair.a, a),
                                         b_.step.digest_side(*pair.b, b), runtime_, keys);
    if (!keys.empty()) {
      result_.unproven.push_back("the saved digests do not cover the values of " +
                                 summarize_keys(keys));
    }
    return of_part;
  }

  /// Whether the globs leave nothing of a part, which then is not missed on the other side.
  bool is_deselected(const ComparisonSide& side, const Part& part) {
    if (!side.step.selects_keys()) return false;
    const PartView view = side.step.checkpoint().view(part);
    if (!view.shown) return false;
    unmatched_.add_part(view.unmatched);
    return view.shown->entries().empty() && !view.shown->incomplete() &&
           side.step.files_beyond_entries(part, view).empty();
  }

  void report_lone_parts(ComparisonSide& side, const ComparisonSide& other) {
    std::erase_if(side.lone_parts, [&](const Part* part) { return is_deselected(side, *part); });
    if (side.lone_parts.empty()) return;
    // A plan lists only the parts that have a layout.
    if (options_.allow_partial || (other.step.is_plan() && !side.step.is_plan())) {
      return result_.warn_of_missing(
          fmt::format("these parts are not compared, since only {} has them: {}", side.step.label(),
                      summarize_names(labels_of_parts(side.lone_parts))));
    }
    // A series of per-rank files counts as one part.
    std::map<std::string, std::vector<const Part*>> by_name;
    for (const Part* part : side.lone_parts) {
      const bool is_in_series = part->kind == PartKind::per_rank;
      by_name[is_in_series ? Name(part->name).shown_series() : part->name].push_back(part);
    }
    for (const auto& [name, parts] : by_name) {
      result_.report.differences.push_back(
          {.kind = side.kind_if_lone,
           .message = parts[0]->kind == PartKind::per_rank
                          ? fmt::format("per-rank files that only {} has: {}", side.step.label(),
                                        summarize_keys(labels_of_parts(parts)))
                          : fmt::format("a part that only {} has", side.step.label()),
           .part = name});
    }
  }

  /// Tells of all that the side has, or knows of, and that was compared in no way.
  void report_what_is_uncovered(const ComparisonSide& side) {
    const Inventory& step = side.step.inventory();
    for (const Finding& unread : step.unread) {
      const std::string& name = unread.file.value();
      const auto is_within = [&](const OtherFile& file) {
        return file.name == name || file.name.starts_with(name + "/");
      };
      if (!sees_models_ && std::ranges::any_of(side.files, is_within)) continue;
      const std::string path = step.folder.path_of(name);
      if (options_.values && !side.step.wants_only_named_keys() &&
          std::ranges::count(step.broken_links, name) > 0 &&
          registry().names_whole_file(name_of(name))) {
        result_.unproven.push_back(printable(path) + " is a link to nothing");
      } else {
        result_.warnings.add(make_finding(Code::unread, {.file = path, .message = unread.message}));
      }
    }
    if (const std::vector<std::string> others = other_steps_of_run(step); !others.empty()) {
      result_.warn_of_missing(
          fmt::format("only {} is compared, and not the other steps of its run: {}",
                      side.step.label(), summarize_keys(others)));
    }
    if (side.step.saved() != nullptr) report_limits_of_digests(side, *side.step.saved());
  }

  void report_limits_of_digests(const ComparisonSide& side, const SavedDigests& saved) {
    if (!saved.other_files) {
      result_.warn_of_missing(fmt::format(
          "{} is from shardkit 0.2, and tells nothing of replicas, ranks' own files or side files",
          side.step.label()));
    }
    result_.add_uncovered(side, side.parts_without_digests);
    if (!sees_models_) result_.add_uncovered(side, saved.uncovered_files);
    const OpenOptions& options = side.step.checkpoint().options();
    if ((!saved.include.empty() && saved.include != options.include) ||
        (!saved.exclude.empty() && saved.exclude != options.exclude)) {
      result_.warn_of_missing(
          fmt::format("{} was saved with --include or --exclude, and tells nothing of other keys",
                      side.step.label()));
    }
  }

  /// Where no difference was found, throws Error unless that means "equal".
  void require_proof(const PartMatch& match) const {
    if (result_.report.compared_parts == 0 && result_.report.compared_files == 0) {
      const Part& part = *match.pairs.at(0).a;
      throw_cannot_run("nothing could be compared: {}",
                       result_.unproven.empty() ? cannot_read(part, a_.step.checkpoint().view(part))
                                                : result_.unproven[0]);
    }
    if (result_.unproven.empty() || options_.allow_partial) return;
    throw_cannot_run("all that could be compared is equal, but {}; --allow-partial accepts that",
                     join(result_.unproven, ", and "));
  }

  ComparisonSide a_;
  ComparisonSide b_;
  const CompareOptions& options_;
  const Runtime& runtime_;
  /// Whether only the weights are compared, as those of a model.
  bool sees_models_;
  UnmatchedInAll unmatched_;
  std::set<int64_t> changed_ranks_;
  /// The parts whose entries have proved equal to the bit.
  std::vector<PartPair> equal_parts_;
  ComparisonResult result_;
};

}  // namespace

DiffReport compare_steps(const ComparedStep& a, const ComparedStep& b,
                         const CompareOptions& options, const Runtime& runtime) {
  DiffReport report = StepComparison(a, b, options, runtime).run();
  for (const ComparedStep* side : {&a, &b}) {
    if (side->saved() == nullptr) side->inventory().folder.store().require_unchanged();
  }
  return report;
}

}  // namespace shardkit
