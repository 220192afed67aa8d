/// Between nested dicts and lists, as torch.save has them, and the flat keys of a state dict.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "formats/pickle/value.hpp"
#include "formats/torch_save/archive.hpp"
#include "lib/base/limits.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::torch_save {

/// A value that becomes one entry.
struct Leaf {
  NestingPath path;
  pickle::Value value;
  /// The items of the dict or list that holds the leaf, and its position among them. `siblings` is
  /// null for the root.
  pickle::Values* siblings = nullptr;
  size_t position = 0;
};

/// A dict whose class is not `dict`, such as an OrderedDict, with the range of the leaves in it.
struct DictOfClass {
  NestingPath path;
  pickle::Value value;
  size_t first_leaf = 0;
  size_t leaf_count = 0;
};

/// The key of a file's one value, if that is no dict.
constexpr char kBareRootKey[] = "value";  // NOLINT(modernize-avoid-c-arrays): is_text() takes it.

/// The keys and values of a dict, or of a standard Mapping that pickles one inside it; else null.
[[nodiscard]] pickle::Values* items_of(pickle::Value value);

/// The leaves of a state dict as DCP 2.14 finds them: every dict is entered, and a list if it
/// holds a tensor or a dict. A dict whose keys are tensors, or spelled alike though of different
/// types, is a leaf. Paths begin with `prefix`. Throws a `limit` Fault on a cycle.
/// `empty_containers`, if given, gets the containers that hold no leaf, each after those inside it.
/// `dicts` gets the dicts of other classes in the same order.
[[nodiscard]] std::vector<Leaf> flatten(pickle::Value root, const NestingPath& prefix,
                                        WorkBudget& budget,
                                        std::vector<EmptyContainer>* empty_containers = nullptr,
                                        std::vector<DictOfClass>* dicts = nullptr);

/// Whether flatten(), with no prefix, had to put `root` under kBareRootKey to give these leaves.
[[nodiscard]] bool is_bare_root(pickle::Value root, std::span<const Leaf> leaves);

/// Copies the dicts and lists that the archive's pickle reaches by several paths, so that changing
/// one of flatten()'s leaves in place changes no other. The leaves themselves are not copied.
void unshare_containers(Archive& archive);

/// The Python value of the dict key that `step` stands for.
[[nodiscard]] pickle::Value dict_key(pickle::Document& document, const PathStep& step);

/// Builds nested dicts and lists from paths: the reverse of flatten().
class Nest {
 public:
  Nest(pickle::Document& document, size_t entry_count)
      : document_(document),
        root_(container(pickle::Kind::dict)),
        budget_(static_cast<int64_t>(entry_count), "the nesting") {}

  [[nodiscard]] pickle::Value root() const { return root_; }

  /// Puts the entry's value at `path`. Throws Error if that path clashes with another entry's.
  void put(const Entry& entry, const NestingPath& path, pickle::Value value);

  /// Adds an empty dict or list, unless its parent was left out or renamed, or its place is taken.
  void put(const EmptyContainer& empty);

  /// The place of the dict that this object made at `path`; null if there is none. The dict may be
  /// replaced there, after which nothing inside it can be found.
  [[nodiscard]] pickle::Value* find(std::span<const PathStep> path);

 private:
  pickle::Value container(pickle::Kind kind);
  /// Whether `parent` was made by container(), and is of the kind that `step` leads into.
  [[nodiscard]] bool can_enter(pickle::Value parent, const PathStep& step) const;
  /// Adds a place for `step` to the parent's items, and returns its position among them. A list's
  /// missing positions become None, as in PyTorch.
  size_t make_room(pickle::Value parent, const PathStep& step);

  pickle::Document& document_;
  std::set<const pickle::Node*> containers_;
  pickle::Value root_;
  WorkBudget budget_;
  std::map<std::pair<const pickle::Node*, PathStep>, size_t> places_;
};

}  // namespace shardkit::torch_save
