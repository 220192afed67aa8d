#include "formats/rank_files/siblings.hpp"

#include <algorithm>

#include "formats/rank_files/probe.hpp"

namespace shardkit::rank_files {
namespace {

bool ends_like_saved_state(const std::string& name) {
  return std::ranges::any_of(std::array{".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".json",
                                        ".npy", ".npz", ".safetensors"},
                             [&](std::string_view suffix) { return name.ends_with(suffix); });
}

class SiblingFinder {
 public:
  SiblingFinder(const Folder& folder, FileSet& set) : folder_(folder), set_(set) {
    taken_.insert(set.strays.begin(), set.strays.end());
    for (const Family& family : set.families) {
      taken_.insert(family.names.begin(), family.names.end());
      const NameField* field = family.pattern ? family.pattern->rank_field() : nullptr;
      if (field == nullptr) continue;
      first_number_ = field->first;
      job_calls_it_rank_ = field->follows_rank_word();
    }
  }

  void add_group(std::vector<std::string> names) {
    std::erase_if(names, [&](const std::string& name) { return taken_.contains(name); });
    if (names.empty()) return;
    const NamePattern pattern = guess_pattern(names);
    Family family{
        .stem = pattern.stem(), .names = pattern.spell_all(set_.mesh), .pattern = pattern};
    if (family.names.empty()) return;
    family.names.resize(set_.saving_ranks);

    const std::set<std::string> expected(family.names.begin(), family.names.end());
    std::vector<std::string> others;
    for (const std::string& name : names) {
      if (!expected.contains(name)) others.push_back(name);
    }
    const size_t present = names.size() - others.size();
    const Sign sign = sign_of_ranks(pattern, names[0], present);
    if (sign == Sign::none) return;
    if (!others.empty() && (sign != Sign::sure || !are_of_further_ranks(others, pattern))) return;
    if (present == expected.size()) {
      if (present == 1 && sign == Sign::count_alone) return;
    } else {
      // Rank 0 alone often saves a file of its own.
      const bool is_rank_zeros = present == 1 && names[0] == family.names[0] &&
                                 set_.naming != FileSet::Naming::torch_checkpointing;
      if (is_rank_zeros || !others.empty()) return;
      if (sign == Sign::likely && 2 * present >= expected.size()) {
        set_.doubtful_families.emplace_back(pattern.skeleton(), present);
      }
      if (sign != Sign::sure) return;
    }
    set_.strays.insert(set_.strays.end(), others.begin(), others.end());
    family.content = content_of(family);
    family.has_prefix = set_.naming != FileSet::Naming::own;
    set_.families.push_back(std::move(family));
  }

 private:
  /// How strongly a group's names and contents say that its numbers are ranks.
  enum class Sign : std::uint8_t {
    none,
    count_alone,  ///< Only a file for each rank, and no other, would show it.
    likely,       ///< Its numbers stand where the job's ranks do, but may count epochs.
    sure,         ///< An absent file is a missing one.
  };

  [[nodiscard]] Sign sign_of_ranks(const NamePattern& pattern, const std::string& first_name,
                                   size_t present) const {
    const std::optional<Probe> probe = probe_file(folder_, first_name);
    // Logs and samples are numbered too, and no job needs them in order to resume.
    if (!probe && !ends_like_saved_state(first_name)) return Sign::none;
    const NameField* field = pattern.rank_field();
    if (field == nullptr) return Sign::count_alone;
    if (!is_named_as_the_job_names(pattern)) {
      return probe || field->follows_rank_word() ? Sign::count_alone : Sign::none;
    }
    if (field->follows_rank_word() || (probe && (probe->saver || probe->has_flat_state))) {
      return Sign::sure;
    }
    // torch_checkpointing gives every item a file for each rank, also those that its index omits.
    const bool is_an_item =
        set_.naming == FileSet::Naming::torch_checkpointing &&
        (first_name.ends_with(".pt") || 2 * present >= static_cast<size_t>(set_.saving_ranks));
    return is_an_item ? Sign::sure : Sign::likely;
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

  /// Whether they differ from the family's names in nothing but the rank.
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

  [[nodiscard]] Family::Content content_of(const Family& family) const {
    const std::optional<Probe> first = probe_file(folder_, family.names[0]);
    if (!first || first->keys.empty()) return Family::Content::own_state;
    if (first->saver || first->has_flat_state) return Family::Content::state_dict;
    if (set_.naming != FileSet::Naming::torch_checkpointing || first->digest.empty()) {
      return Family::Content::own_state;
    }
    // An item that is the same on every rank, such as a step count, belongs to the whole job.
    const bool is_shared = std::ranges::all_of(family.names, [&](const std::string& name) {
      const std::optional<Probe> other = probe_file(folder_, name);
      return other && other->digest == first->digest;
    });
    return is_shared ? Family::Content::state_dict : Family::Content::own_state;
  }

  const Folder& folder_;
  FileSet& set_;
  std::set<std::string> taken_;
  int64_t first_number_ = 0;
  bool job_calls_it_rank_ = false;
};

}  // namespace

void add_sibling_families(const Folder& folder, const NameGroups& groups, FileSet& set) {
  SiblingFinder finder(folder, set);
  for (const auto& [skeleton, names] : groups) {
    // The shards of an exported model are numbered too.
    const bool is_export = skeleton.find("-#-of-#.") != std::string::npos &&
                           (skeleton.ends_with(".safetensors") || skeleton.ends_with(".bin"));
    if (skeleton != names[0] && !is_export) finder.add_group(names);
  }
}

}  // namespace shardkit::rank_files
