#include "lib/verdict/file_comparison.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/file_matching.hpp"
#include "lib/verdict/other_files.hpp"

namespace shardkit {
namespace {

class FileComparison {
 public:
  FileComparison(ComparisonSide& a, ComparisonSide& b, std::span<const PartPair> equal_parts,
                 const CompareOptions& options, const Runtime& runtime, ComparisonResult& result)
      : a_(a),
        b_(b),
        equal_parts_(equal_parts),
        options_(options),
        runtime_(runtime),
        result_(result) {}

  void run(std::span<const PartPair> parts) {
    for (ComparisonSide* side : {&a_, &b_}) {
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
    std::map<ComparisonSide*, std::vector<const OtherFile*>> lone_files;
    for (const FilePair& pair : match_files(a_.files, b_.files, parts)) {
      if (pair.is_of_further_rank) {
        of_further_ranks.push_back(pair.either().name);
      } else if (pair.a != nullptr && pair.b != nullptr) {
        compare_file_pair(*pair.a, *pair.b);
      } else {
        lone_files[pair.a != nullptr ? &a_ : &b_].push_back(&pair.either());
      }
    }
    take_out_repeated_files(a_, b_, lone_files[&a_], of_further_ranks);
    take_out_repeated_files(b_, a_, lone_files[&b_], of_further_ranks);
    result_.warn_of_further_ranks(of_further_ranks);
    report_lone_files(a_, lone_files[&a_], b_);
    report_lone_files(b_, lone_files[&b_], a_);
    std::ranges::stable_sort(result_.report.side_files, natural_less, &SideFileDifference::name);
  }

 private:
  /// The larger of two jobs may have a file for each of its ranks, and those of its further ranks
  /// may only repeat files that both jobs have. This moves their names from `lone` to `repeated`.
  void take_out_repeated_files(ComparisonSide& side, const ComparisonSide& other,
                               std::vector<const OtherFile*>& lone,
                               std::vector<std::string>& repeated) const {
    const int ranks = side.step.inventory().world_size().value_or(0);
    if (lone.empty() || ranks <= other.step.inventory().world_size().value_or(ranks)) return;
    std::map<std::string, std::map<std::string, OtherFile>> by_series;
    const auto add = [&](const OtherFile& file) {
      by_series[Name(file.name).series()].emplace(file.name, file);
    };
    for (const OtherFile& file : side.files) {
      if (file.role == OtherFileRole::unread) add(file);
    }
    for (const Part& part : side.step.inventory().parts) {
      if (const auto file = side.step.only_file_of(part)) add(*file);
    }
    const auto content_of = [&](const OtherFile& file) {
      return options_.values ? side.step.digest_of(file, runtime_) : std::to_string(file.bytes);
    };
    std::set<std::string> lone_names;
    for (const OtherFile* file : lone) lone_names.insert(file->name);
    std::set<std::string> found;
    for (const auto& [series, files] : by_series) {
      const auto is_lone = [&](const auto& one) { return lone_names.contains(one.first); };
      if (std::ssize(files) != ranks || std::ranges::none_of(files, is_lone)) continue;
      std::set<std::string> in_both;
      for (const auto& one : files) {
        if (!is_lone(one)) in_both.insert(content_of(one.second));
      }
      for (const auto& one : files) {
        if (is_lone(one) && in_both.contains(content_of(one.second))) found.insert(one.first);
      }
    }
    std::erase_if(lone, [&](const OtherFile* file) { return found.contains(file->name); });
    std::erase_if(side.lone_parts, [&](const Part* part) { return found.contains(part->name); });
    repeated.insert(repeated.end(), found.begin(), found.end());
  }

  void compare_file_pair(const OtherFile& a, const OtherFile& b) {
    if (is_second_copy(a) || is_second_copy(b)) {
      return compare_second_copies(a, b);
    }
    std::erase_if(a_.lone_parts, [&](const Part* part) { return part->name == a.name; });
    std::erase_if(b_.lone_parts, [&](const Part* part) { return part->name == b.name; });
    const OtherFile& telling = a.role != OtherFileRole::side ? a : b;
    if (telling.role == OtherFileRole::side) {
      if (options_.values ? !are_equal_files(a, b) : a.bytes != b.bytes) {
        result_.report.side_files.push_back({a.name, DifferenceKind::bytes});
      }
    } else if (!options_.values) {
      if (telling.role == OtherFileRole::unread) warn_unread(a_, a);
    } else if (are_equal_files(a, b)) {
      ++result_.report.compared_files;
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
               must_be_equal(a)) {
      add_file_difference(a, DifferenceKind::values, "its tensors differ; " + a.reason);
    }
  }

  void report_lone_files(const ComparisonSide& side, const std::vector<const OtherFile*>& files,
                         const ComparisonSide& other) {
    std::vector<std::string> uncovered;
    for (const OtherFile* file : files) {
      if (file->role == OtherFileRole::part) continue;
      if (is_second_copy(*file)) {
        if (options_.values) static_cast<void>(side.step.digest_of(*file, runtime_));
      } else if (file->role == OtherFileRole::side) {
        if (other.step.lists_files()) {
          result_.report.side_files.push_back({file->name, side.kind_if_lone});
        }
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
    result_.add_uncovered(other, uncovered);
  }

  void add_file_difference(const OtherFile& file, DifferenceKind kind, std::string message) {
    result_.report.differences.push_back(
        {.kind = kind, .message = std::move(message), .part = file.part, .file = file.name});
  }

  [[nodiscard]] bool must_be_equal(const OtherFile& copy) const {
    return std::ranges::any_of(equal_parts_, [&](const PartPair& pair) {
      return pair.a->name == copy.part &&
             (copy.role == OtherFileRole::working_copy ||
              (pair.a->format == pair.b->format && pair.a->world_size == pair.b->world_size));
    });
  }

  void warn_unread(const ComparisonSide& side, const OtherFile& file) {
    const std::string& path = side.step.saved() != nullptr ? file.name : file.path;
    result_.warnings.add(make_finding(Code::unread, {.file = path, .message = file.reason}));
  }

  ComparisonSide& a_;
  ComparisonSide& b_;
  std::span<const PartPair> equal_parts_;
  const CompareOptions& options_;
  const Runtime& runtime_;
  ComparisonResult& result_;
};

}  // namespace

void compare_other_files(ComparisonSide& a, ComparisonSide& b, std::span<const PartPair> parts,
                         std::span<const PartPair> equal_parts, const CompareOptions& options,
                         const Runtime& runtime, ComparisonResult& result) {
  FileComparison(a, b, equal_parts, options, runtime, result).run(parts);
}

}  // namespace shardkit
