#include "lib/verdict/step_comparison.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/comparison.hpp"
#include "lib/format/registry.hpp"
#include "lib/verdict/file_matching.hpp"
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
    if (!sees_models_) compare_files(match.pairs);
    for (Side* side : {&a_, &b_}) {
      report_lone_parts(*side, side == &a_ ? b_ : a_);
      report_what_is_uncovered(*side);
    }
    unmatched_.report(warnings_);
    if (report_.differences.empty()) require_proof(match);
    for (const std::string& gap : unproven_) warn_of_missing(gap);
    report_.warnings = warnings_.listed();
    report_.changed_ranks.assign(changed_ranks_.begin(), changed_ranks_.end());
    return std::move(report_);
  }

 private:
  struct Side {
    const ComparedStep& step;
    DifferenceKind kind_if_lone;
    std::vector<const Part*> lone_parts = {};
    std::vector<OtherFile> files = {};
    std::vector<std::string> parts_without_digests = {};
  };

  [[nodiscard]] PartMatch match_the_parts() {
    const Checkpoint& a = a_.step.checkpoint();
    const Checkpoint& b = b_.step.checkpoint();
    if (sees_models_) return {.pairs = {{&a.weights(), &b.weights()}}};
    PartMatch match = match_parts(a.inventory(), b.inventory());
    if (leaves_weights_out(match)) pair_weights(match);
    for (const CountMismatch& mismatch : match.mismatches) {
      if (mismatch.kind == PartKind::piece) {
        report_.differences.push_back(
            {.key = mismatch.series,
             .kind = DifferenceKind::layout,
             .message = fmt::format("{} -> {} model-parallel pieces", mismatch.in_a, mismatch.in_b),
             .part = mismatch.series});
      } else {
        pair_common_ranks(mismatch, match);
      }
    }
    if (match.pairs.empty() && report_.differences.empty()) throw_no_match(match);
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
    const PartPair pair{a_.step.checkpoint().find_weights(), b_.step.checkpoint().find_weights()};
    if (pair.a == nullptr || pair.b == nullptr) throw_no_match(match);
    const PartView a = a_.step.checkpoint().readable_view(*pair.a);
    const PartView b = b_.step.checkpoint().readable_view(*pair.b);
    const auto is_in_b = [&](const Entry& entry) { return b.shown->find(entry.key) != nullptr; };
    if (std::ranges::none_of(a.shown->entries(), is_in_b)) throw_no_match(match);
    match.pairs.insert(match.pairs.begin(), pair);
    std::erase(match.only_in_a, pair.a);
    std::erase(match.only_in_b, pair.b);
  }

  /// Pairs the files of the ranks that both sides have. The others are lone parts, unless each side
  /// has the training state of just as many ranks as its own job had.
  void pair_common_ranks(const CountMismatch& mismatch, PartMatch& match) {
    const PartMatch of_ranks = match_ranks(mismatch);
    match.pairs.insert(match.pairs.end(), of_ranks.pairs.begin(), of_ranks.pairs.end());
    if (mismatch.of_a[0]->role == PartRole::training_state &&
        a_.step.world_size() == std::ssize(mismatch.of_a) &&
        b_.step.world_size() == std::ssize(mismatch.of_b)) {
      warn_of_further_ranks(labels_of_parts(of_ranks.only_in_a));
      warn_of_further_ranks(labels_of_parts(of_ranks.only_in_b));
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

  /// Shows a part, and notes the files that it has beyond its entries.
  PartView open(Side& side, const Part& part) {
    PartView view = side.step.checkpoint().view(part);
    const std::vector<OtherFile> files = side.step.files_beyond_entries(part, view);
    side.files.insert(side.files.end(), files.begin(), files.end());
    if (!view.shown) {
      if (files.empty() && side.step.saved() == nullptr) throw Error(cannot_read(part, view));
      return view;
    }
    warn_of_opening(view, unmatched_, warnings_);
    for (const IndexFinding& found : view.shown->findings()) {
      const bool is_left_to_files =
          !sees_models_ && std::ranges::count(files, found.finding.message, &OtherFile::reason) > 0;
      if (tells_of_missing_values(found.finding) && !is_left_to_files) warnings_.add(found.finding);
    }
    return view;
  }

  /// Whether saved digests list the part and tell nothing of it. That leaves a gap in the proof,
  /// unless the globs select nothing of its match on the other side.
  static bool note_if_without_digests(Side& side, const Part& part, const PartView& of_match) {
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
    const PartView a = open(a_, *pair.a);
    const PartView b = open(b_, *pair.b);
    const bool a_lacks_digests = note_if_without_digests(a_, *pair.a, b);
    if (note_if_without_digests(b_, *pair.b, a) || a_lacks_digests) return;
    // Two parts that cannot be read are compared as files.
    if (!a.shown && !b.shown && !sees_models_) return;
    if (!a.shown) throw Error(cannot_read(*pair.a, a));
    if (!b.shown) throw Error(cannot_read(*pair.b, b));

    DiffReport of_part = compare_entries(pair, a, b);
    const bool has_same_files = pair.a->format == pair.b->format &&
                                pair.a->world_size == pair.b->world_size && !options_.tolerance;
    if (of_part.empty() && has_same_files) parts_with_same_copies_.insert(pair.a->name);
    for (Difference& difference : of_part.differences) {
      difference.part = pair.a->name;
      report_.differences.push_back(std::move(difference));
    }
    for (const std::string& file : of_part.stale_files) {
      report_.stale_files.push_back(pair.b->prefix + file);
    }
    changed_ranks_.insert(of_part.changed_ranks.begin(), of_part.changed_ranks.end());
    report_.change += of_part.change;
    report_.moved_bytes += of_part.moved_bytes;
    report_.compared_keys += of_part.compared_keys;
    ++report_.compared_parts;
  }

  DiffReport compare_entries(const PartPair& pair, const PartView& a, const PartView& b) {
    if (a_.step.saved() == nullptr && b_.step.saved() == nullptr) {
      return run_comparison(*a.shown, *b.shown, options_, runtime_);
    }
    std::vector<std::string> keys;
    DiffReport of_part = compare_digests(a_.step.digest_side(*pair.a, a),
                                         b_.step.digest_side(*pair.b, b), runtime_, keys);
    if (!keys.empty()) {
      unproven_.push_back("the saved digests do not cover the values of " + summarize_keys(keys));
    }
    return of_part;
  }

  void compare_files(std::span<const PartPair> parts) {
    for (Side* side : {&a_, &b_}) {
      for (OtherFile& file : side->step.files_outside_parts()) {
        // Such a file has no keys, so it has none of the wanted ones.
        if (file.role == OtherFileRole::unread && side->step.wants_only_named_keys()) continue;
        side->files.push_back(std::move(file));
      }
      // What is a part on one side may be a mere file on the other, as a rank's own file is once
      // the part that carried it has been converted.
      for (const Part* part : side->lone_parts) {
        if (auto file = side->step.only_file_of(*part)) side->files.push_back(std::move(*file));
      }
    }
    std::vector<std::string> of_further_ranks;
    std::map<Side*, std::vector<const OtherFile*>> lone_files;
    for (const FilePair& pair : match_files(a_.files, b_.files, parts)) {
      if (pair.is_of_further_rank) {
        of_further_ranks.push_back(pair.either().name);
      } else if (pair.a != nullptr && pair.b != nullptr) {
        compare_file_pair(*pair.a, *pair.b);
      } else {
        lone_files[pair.a != nullptr ? &a_ : &b_].push_back(&pair.either());
      }
    }
    warn_of_further_ranks(of_further_ranks);
    report_lone_files(a_, lone_files[&a_], b_);
    report_lone_files(b_, lone_files[&b_], a_);
    std::ranges::stable_sort(report_.side_files, natural_less, &SideFileDifference::name);
  }

  void compare_file_pair(const OtherFile& a, const OtherFile& b) {
    if (a.role == OtherFileRole::second_copy || b.role == OtherFileRole::second_copy) {
      return compare_second_copies(a, b);
    }
    std::erase_if(a_.lone_parts, [&](const Part* part) { return part->name == a.name; });
    std::erase_if(b_.lone_parts, [&](const Part* part) { return part->name == b.name; });
    const OtherFile& telling = a.role != OtherFileRole::side ? a : b;
    if (telling.role == OtherFileRole::side) {
      if (options_.values ? !are_equal_files(a, b) : a.bytes != b.bytes) {
        report_.side_files.push_back({a.name, DifferenceKind::bytes});
      }
    } else if (!options_.values) {
      if (telling.role == OtherFileRole::unread) warn_unread(a_, a);
    } else if (are_equal_files(a, b)) {
      ++report_.compared_files;
    } else {
      add_file_difference(a, DifferenceKind::bytes, "its bytes differ; " + telling.reason);
    }
  }

  [[nodiscard]] bool are_equal_files(const OtherFile& a, const OtherFile& b) const {
    if (a.bytes != b.bytes) return false;
    if (a_.step.saved() == nullptr && b_.step.saved() == nullptr) {
      return have_same_bytes(a_.step.inventory(), a, b_.step.inventory(), b, runtime_);
    }
    return a_.step.digest_of(a, runtime_) == b_.step.digest_of(b, runtime_);
  }

  /// A second copy follows from the entries, so it is a difference of its own only where they are
  /// equal and stored alike. Reading it checks it in any case.
  void compare_second_copies(const OtherFile& a, const OtherFile& b) {
    if (a.role != b.role) {
      report_lone_files(a_, {&a}, b_);
      report_lone_files(b_, {&b}, a_);
    } else if (options_.values &&
               a_.step.digest_of(a, runtime_) != b_.step.digest_of(b, runtime_) &&
               parts_with_same_copies_.contains(a.part)) {
      add_file_difference(a, DifferenceKind::values, "its tensors differ; " + a.reason);
    }
  }

  void report_lone_files(const Side& side, const std::vector<const OtherFile*>& files,
                         const Side& other) {
    std::vector<std::string> uncovered;
    for (const OtherFile* file : files) {
      if (file->role == OtherFileRole::part) continue;
      if (file->role == OtherFileRole::second_copy) {
        if (options_.values) static_cast<void>(side.step.digest_of(*file, runtime_));
      } else if (file->role == OtherFileRole::side) {
        if (other.step.lists_files()) report_.side_files.push_back({file->name, side.kind_if_lone});
      } else if (other.step.is_plan()) {
        if (file->role == OtherFileRole::unread) warn_unread(side, *file);
      } else if (!other.step.lists_files()) {
        uncovered.push_back(file->name);
      } else if (options_.allow_partial) {
        warn_unread(side, *file);
      } else {
        add_file_difference(
            *file, side.kind_if_lone,
            fmt::format("{}; {} has no match for it", file->reason, other.step.label()));
      }
    }
    add_uncovered(other, uncovered);
  }

  void add_file_difference(const OtherFile& file, DifferenceKind kind, std::string message) {
    report_.differences.push_back(
        {.kind = kind, .message = std::move(message), .part = file.part, .file = file.name});
  }

  /// Whether the globs leave nothing of a part, which then is not missed on the other side.
  bool is_deselected(const Side& side, const Part& part) {
    if (!side.step.selects_keys()) return false;
    const PartView view = side.step.checkpoint().view(part);
    if (!view.shown) return false;
    unmatched_.add_part(view.unmatched);
    return view.shown->entries().empty() && !view.shown->incomplete() &&
           side.step.files_beyond_entries(part, view).empty();
  }

  void report_lone_parts(Side& side, const Side& other) {
    std::erase_if(side.lone_parts, [&](const Part* part) { return is_deselected(side, *part); });
    if (side.lone_parts.empty()) return;
    // A plan lists only the parts that have a layout.
    if (options_.allow_partial || (other.step.is_plan() && !side.step.is_plan())) {
      return warn_of_missing(fmt::format("these parts are not compared, since only {} has them: {}",
                                         side.step.label(),
                                         summarize_names(labels_of_parts(side.lone_parts))));
    }
    // A series of per-rank files counts as one part.
    std::map<std::string, std::vector<const Part*>> by_name;
    for (const Part* part : side.lone_parts) {
      const bool is_in_series = part->kind == PartKind::per_rank;
      by_name[is_in_series ? Name(part->name).shown_series() : part->name].push_back(part);
    }
    for (const auto& [name, parts] : by_name) {
      report_.differences.push_back(
          {.kind = side.kind_if_lone,
           .message = parts[0]->kind == PartKind::per_rank
                          ? fmt::format("per-rank files that only {} has: {}", side.step.label(),
                                        summarize_keys(labels_of_parts(parts)))
                          : fmt::format("a part that only {} has", side.step.label()),
           .part = name});
    }
  }

  /// Tells of all that the side has, or knows of, and that was compared in no way.
  void report_what_is_uncovered(const Side& side) {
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
        unproven_.push_back(printable(path) + " is a link to nothing");
      } else {
        warnings_.add(make_finding(Code::unread, {.file = path, .message = unread.message}));
      }
    }
    if (const std::vector<std::string> others = other_steps_of_run(step); !others.empty()) {
      warn_of_missing(fmt::format("only {} is compared, and not the other steps of its run: {}",
                                  side.step.label(), summarize_keys(others)));
    }
    if (side.step.saved() != nullptr) report_limits_of_digests(side, *side.step.saved());
  }

  void report_limits_of_digests(const Side& side, const SavedDigests& saved) {
    if (!saved.other_files) {
      warn_of_missing(fmt::format(
          "{} is from shardkit 0.2, and tells nothing of replicas, ranks' own files or side files",
          side.step.label()));
    }
    add_uncovered(side, side.parts_without_digests);
    if (!sees_models_) add_uncovered(side, saved.uncovered_files);
    const OpenOptions& options = side.step.checkpoint().options();
    if ((!saved.include.empty() && saved.include != options.include) ||
        (!saved.exclude.empty() && saved.exclude != options.exclude)) {
      warn_of_missing(
          fmt::format("{} was saved with --include or --exclude, and tells nothing of other keys",
                      side.step.label()));
    }
  }

  void add_uncovered(const Side& side, std::span<const std::string> names) {
    if (names.empty()) return;
    std::string clause =
        fmt::format("{} has no digests of {}", side.step.label(), summarize_names(names));
    if (std::ranges::count(unproven_, clause) == 0) unproven_.push_back(std::move(clause));
  }

  /// Where no difference was found, throws Error unless that means "equal".
  void require_proof(const PartMatch& match) const {
    if (report_.compared_parts == 0 && report_.compared_files == 0) {
      const Part& part = *match.pairs.at(0).a;
      throw_cannot_run(
          "nothing could be compared: {}",
          unproven_.empty() ? cannot_read(part, a_.step.checkpoint().view(part)) : unproven_[0]);
    }
    if (unproven_.empty() || options_.allow_partial) return;
    throw_cannot_run("all that could be compared is equal, but {}; --allow-partial accepts that",
                     join(unproven_, ", and "));
  }

  void warn_unread(const Side& side, const OtherFile& file) {
    const std::string& path = side.step.saved() != nullptr ? file.name : file.path;
    warnings_.add(make_finding(Code::unread, {.file = path, .message = file.reason}));
  }

  void warn_of_further_ranks(std::span<const std::string> names) {
    if (names.empty()) return;
    warn_of_missing("these files are not compared, since the other job has no such ranks: " +
                    summarize_names(names));
  }

  void warn_of_missing(std::string message) {
    warnings_.add(as_warning(make_finding(Code::missing_part, {.message = std::move(message)})));
  }

  Side a_;
  Side b_;
  const CompareOptions& options_;
  const Runtime& runtime_;
  /// Whether only the weights are compared, as those of a model.
  bool sees_models_;
  UnmatchedInAll unmatched_;
  Findings warnings_;
  /// Clauses that each name something which is not known to be equal, or to differ.
  std::vector<std::string> unproven_;
  /// A's parts whose second copies of the weights must equal B's.
  std::set<std::string> parts_with_same_copies_;
  std::set<int64_t> changed_ranks_;
  DiffReport report_;
};

}  // namespace

DiffReport compare_steps(const ComparedStep& a, const ComparedStep& b,
                         const CompareOptions& options, const Runtime& runtime) {
  return StepComparison(a, b, options, runtime).run();
}

}  // namespace shardkit
