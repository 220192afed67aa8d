#include "formats/rank_files/discovery.hpp"

#include <algorithm>

namespace shardkit::rank_files {
namespace {

bool ends_like_saved_state(const std::string& name) {
  return ends_with_any(name, {".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".json", ".npy",
                              ".npz", ".safetensors"});
}

/// Finds the series that lie beside those with sharded tensors. Nothing in their files tells a
/// rank.
class SiblingFinder {
 public:
  SiblingFinder(Prober& prober, FileSet& set) : prober_(prober), set_(set) {
    taken_.insert(set.strays.begin(), set.strays.end());
    taken_.insert(set.other_saves.begin(), set.other_saves.end());
    for (const FileSeries& series : set.series) {
      taken_.insert(series.names.begin(), series.names.end());
      const NameField* field = series.pattern ? series.pattern->rank_field() : nullptr;
      if (field == nullptr) continue;
      first_number_ = field->first;
      job_calls_it_rank_ = field->follows_rank_word();
    }
  }

  void add_group(std::vector<std::string> names) {
    std::erase_if(names, [&](const std::string& name) { return taken_.contains(name); });
    if (names.empty()) return;
    const NamePattern pattern = guess_pattern(names);
    FileSeries series{
        .stem = pattern.stem(), .names = pattern.spell_all(set_.mesh), .pattern = pattern};
    if (series.names.empty()) return;
    series.names.resize(set_.saving_ranks);

    const std::set<std::string> expected(series.names.begin(), series.names.end());
    std::vector<std::string> others;
    for (const std::string& name : names) {
      if (!expected.contains(name)) others.push_back(name);
    }
    const size_t present = names.size() - others.size();
    const RankEvidence evidence = evidence_of_ranks(pattern, names[0], present);
    if (evidence == RankEvidence::none) return;
    if (!others.empty() &&
        (evidence != RankEvidence::sure || !are_of_further_ranks(others, pattern))) {
      return;
    }
    if (present == expected.size()) {
      if (present == 1 && evidence == RankEvidence::count_alone) return;
    } else {
      // Rank 0 alone often saves a file of its own.
      const bool is_rank_zeros = present == 1 && names[0] == series.names[0] &&
                                 set_.naming != FileSet::Naming::torch_checkpointing;
      if (is_rank_zeros || !others.empty()) return;
      if (evidence == RankEvidence::likely && 2 * present >= expected.size()) {
        set_.series_with_gaps.emplace_back(pattern.skeleton(), present);
      }
      if (evidence != RankEvidence::sure) return;
    }
    set_.strays.insert(set_.strays.end(), others.begin(), others.end());
    series.content = content_of(series);
    series.has_prefix = set_.naming != FileSet::Naming::custom;
    set_.series.push_back(std::move(series));
  }

 private:
  /// How strongly a group's names and contents say that its numbers are ranks.
  enum class RankEvidence : std::uint8_t {
    none,
    count_alone,  ///< Only a file for each rank, and no other, would show it.
    likely,       ///< Its numbers stand where the job's ranks do, but may count epochs.
    sure,         ///< An absent file is a missing one.
  };

  [[nodiscard]] RankEvidence evidence_of_ranks(const NamePattern& pattern,
                                               const std::string& first_name,
                                               size_t present) const {
    const Probe* probe = prober_.probe(first_name);
    // Logs and samples are numbered too, and no job needs them in order to resume.
    if (probe == nullptr && !ends_like_saved_state(first_name)) return RankEvidence::none;
    const NameField* field = pattern.rank_field();
    if (field == nullptr) return RankEvidence::count_alone;
    if (!is_named_as_the_job_names(pattern)) {
      return probe != nullptr || field->follows_rank_word() ? RankEvidence::count_alone
                                                            : RankEvidence::none;
    }
    if (field->follows_rank_word() ||
        (probe != nullptr && (probe->saver || probe->has_flat_state))) {
      return RankEvidence::sure;
    }
    // torch_checkpointing gives every item a file for each rank, also those that its index omits.
    const bool is_an_item =
        set_.naming == FileSet::Naming::torch_checkpointing &&
        (first_name.ends_with(".pt") || 2 * present >= static_cast<size_t>(set_.saving_ranks));
    return is_an_item ? RankEvidence::sure : RankEvidence::likely;
  }

  [[nodiscard]] NamePattern guess_pattern(const std::vector<std::string>& names) const {
    NamePattern pattern = NamePattern::of(names.front());
    const NamePattern last = NamePattern::of(names.back());
    for (size_t i = 0; i < pattern.fields.size(); ++i) {
      NameField& field = pattern.fields[i];
      const bool ends_a_lone_name = names.size() == 1 && i + 1 == pattern.fields.size();
      const bool may_count_ranks = field.digits != last.fields[i].digits || ends_a_lone_name;
      if (const std::optional<size_t> axis = field.named_axis(set_.mesh)) {
        field.role = NameField::Role::coordinate;
        field.axis = set_.mesh.names[*axis];
      } else if (field.follows_world_size_word()) {
        if (field.number() == set_.world_size()) field.role = NameField::Role::world_size;
      } else if (field.follows_rank_word() || (may_count_ranks && !field.follows_step_word())) {
        field.role = NameField::Role::rank;
        field.first = field.number() == 0 ? 0 : first_number_;
      }
    }
    return pattern;
  }

  [[nodiscard]] bool is_named_as_the_job_names(const NamePattern& pattern) const {
    const NameField* field = pattern.rank_field();
    if (field == nullptr || set_.naming == FileSet::Naming::verl) return false;
    if (field->follows_rank_word()) return true;
    const bool is_like_an_item = field == &pattern.fields.back() && field->before.ends_with('_') &&
                                 pattern.skeleton().find('/') == std::string::npos;
    return is_like_an_item && !job_calls_it_rank_;
  }

  /// Whether the names differ from those of the pattern in nothing but the rank.
  [[nodiscard]] static bool are_of_further_ranks(const std::vector<std::string>& names,
                                                 const NamePattern& pattern) {
    return std::ranges::all_of(names, [&](const std::string& name) {
      const NamePattern other = NamePattern::of(name);
      return std::ranges::equal(
          pattern.fields, other.fields, [](const NameField& ours, const NameField& theirs) {
            return ours.role == NameField::Role::rank || ours.digits == theirs.digits;
          });
    });
  }

  [[nodiscard]] FileSeries::Content content_of(const FileSeries& series) const {
    const Probe* first = prober_.probe(series.names[0]);
    if (first == nullptr || first->keys->empty()) return FileSeries::Content::per_rank_state;
    if (first->saver || first->has_flat_state) return FileSeries::Content::state_dict;
    if (set_.naming != FileSet::Naming::torch_checkpointing || first->digest.empty()) {
      return FileSeries::Content::per_rank_state;
    }
    // An item that is the same on every rank, such as a step count, belongs to the whole job.
    const bool is_shared = std::ranges::all_of(series.names, [&](const std::string& name) {
      const Probe* other = prober_.probe(name);
      return other != nullptr && other->digest == first->digest;
    });
    return is_shared ? FileSeries::Content::state_dict : FileSeries::Content::per_rank_state;
  }

  Prober& prober_;
  FileSet& set_;
  std::set<std::string> taken_;
  int64_t first_number_ = 0;
  bool job_calls_it_rank_ = false;
};

}  // namespace

void add_sibling_series(Prober& prober, const FileGroups& groups, FileSet& set) {
  SiblingFinder finder(prober, set);
  for (const auto& [skeleton, names] : groups) {
    // The shards of an exported model are numbered too.
    const bool is_export = skeleton.find("-#-of-#.") != std::string::npos &&
                           ends_with_any(skeleton, {".safetensors", ".bin"});
    if (skeleton != names[0] && !is_export) finder.add_group(names);
  }
}

}  // namespace shardkit::rank_files
