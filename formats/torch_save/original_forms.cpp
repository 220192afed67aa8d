#include "formats/torch_save/original_forms.hpp"

#include <algorithm>
#include <unordered_set>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/dict_attributes.hpp"
#include "formats/torch_save/module_versions.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

bool has_shared_dict(std::span<const DictOfClass> dicts) {
  std::unordered_set<const pickle::Node*> seen;
  return std::ranges::any_of(
      dicts, [&](const DictOfClass& dict) { return !seen.insert(&dict.value.node()).second; });
}

bool holds_tensors(Value value, WorkBudget& budget) {
  bool found = false;
  pickle::for_each_persistent(value, budget, [&](Value /*id*/) { found = true; });
  return found;
}

/// Adds the keys and values of `more` that `items` has no key for.
void add_new_items(pickle::Values& items, const pickle::Values& more) {
  std::unordered_set<std::string_view> names;
  for (size_t i = 0; i < items.size(); i += 2) {
    if (items[i].is(Kind::text)) names.insert(items[i].text());
  }
  for (size_t i = 0; i < more.size(); i += 2) {
    if (more[i].is(Kind::text) && names.contains(more[i].text())) continue;
    items.insert(items.end(), {more[i], more[i + 1]});
  }
}

/// Several files, or a renaming, can bring the items of two dicts into one.
void merge_attributes(Value into, Value from) {
  pickle::Values* more = attribute_items(from);
  if (more == nullptr) return;
  pickle::Values* own = attribute_items(into);
  if (own == nullptr) {
    if (into.part(pickle::ObjectPart::state).is(Kind::none)) {
      into.set_part(pickle::ObjectPart::state, from.part(pickle::ObjectPart::state));
    }
    return;
  }
  const pickle::Values* more_versions = module_versions_of(from);
  pickle::Values* versions = module_versions_of(into);
  if (versions != nullptr && more_versions != nullptr && versions != more_versions) {
    add_new_items(*versions, *more_versions);
  }
  if (own != more) add_new_items(*own, *more);
}

}  // namespace

/// Exchanges the items of one dict. Some classes repeat their items among their attributes or their
/// arguments, and the old values must not live on there.
struct OriginalForms::Refill {
  Refill(Value original, pickle::Document& document) : dict(original) {
    if (items_of(dict) == nullptr) {
      dict.set_part(pickle::ObjectPart::dict_items, document.make(Kind::dict));
    }
    const pickle::Values own = own_attributes(dict);
    const pickle::Values items = std::exchange(*items_of(dict), {});
    if (pickle::Values* attributes = attribute_items(dict)) {
      repeats_items = own.size() < attributes->size();
      *attributes = own;
    }
    pickle::Values& arguments = dict.arguments();
    for (size_t at = 0; at < arguments.size(); ++at) {
      for (size_t i = 0; i < items.size() && arguments[at].has_node(); i += 2) {
        const bool is_item = items[i].is(Kind::text) && items[i + 1].has_node() &&
                             &items[i + 1].node() == &arguments[at].node();
        if (!is_item || arguments[at].is(Kind::global)) continue;
        items_in_arguments.emplace_back(at, items[i].text());
        arguments[at] = Value();
      }
    }
  }

  /// Takes the items of the plain dict in `place`, and then its place.
  void fill(Value& place) const {
    *items_of(dict) = place.items();
    if (repeats_items) add_new_items(*attribute_items(dict), place.items());
    for (const auto& [at, name] : items_in_arguments) {
      if (const Value* item = pickle::find_item(place, name)) dict.arguments()[at] = *item;
    }
    place = dict;
  }

  Value dict;
  bool repeats_items = false;
  std::vector<std::pair<size_t, std::string_view>> items_in_arguments;
};

OriginalForms::OriginalForms(const WriteJob& job, ArchiveSet& archives, pickle::Document& document)
    : job_(job), archives_(archives), document_(document) {
  const StateDict& source = job.state_dict();
  for (const NestedFile& nested : source.origin().nested_files) open(nested);
  const auto is_renamed = [](const Entry& entry) { return entry.key != entry.stored_key(); };
  if (!files_.empty() &&
      (job.edits.is_selected || std::ranges::any_of(source.entries(), is_renamed))) {
    for (const Entry& entry : source.entries()) entries_.emplace(entry.stored_key(), &entry);
  }
}

void OriginalForms::open(const NestedFile& nested) {
  File& file = files_.emplace_back(nested.name,
                                   job_.state_dict().origin().folder.open_existing(nested.name));
  Archive& archive = file.archive;
  const auto find_leaves = [&] {
    WorkBudget budget = archive.budget();
    file.dicts.clear();
    file.leaves = flatten(archive.root(), nested.prefix, budget, nullptr, &file.dicts);
  };
  find_leaves();
  if (has_shared_dict(file.dicts)) {
    unshare_containers(archive);
    find_leaves();
  }
  for (const Leaf& leaf : file.leaves) {
    if (is_more_than_elements(leaf.value)) {
      tensors_.try_emplace(join_path(leaf.path), &file, leaf.value);
    }
  }
  has_bare_root_ = nested.prefix.empty() && is_bare_root(archive.root(), file.leaves);
}

Value OriginalForms::tensor(const Entry& entry) {
  PlainTensor like{.dtype = job_.dtype(entry),
                   .quantization = job_.source.storage_layout_of(entry).quantization};
  const std::string* copied = job_.edits.original_of(entry);
  const auto found = tensors_.find(copied != nullptr ? *copied : entry.stored_key());
  if (found == tensors_.end()) {
    return archives_.tensor(document_, entry, whole_box(entry.shape), std::move(like));
  }
  const auto& [file, original] = found->second;
  like.requires_grad = entry.traits().requires_grad;
  const Value elements =
      archives_.tensor(document_, entry, whole_box(entry.shape), std::move(like));
  return file->kept.emplace_back(with_elements(original, elements, document_));
}

std::optional<NestingPath> OriginalForms::new_path_of(const Leaf& leaf) const {
  const auto found = entries_.find(join_path(leaf.path));
  return found != entries_.end() ? std::optional(path_or_key(*found->second)) : std::nullopt;
}

/// A dict goes where most of its leaves went.
std::optional<NestingPath> OriginalForms::new_path_of(const File& file,
                                                      const DictOfClass& dict) const {
  if (entries_.empty() || dict.leaf_count == 0) return dict.path;
  std::map<NestingPath, size_t> votes;
  for (const Leaf& leaf : std::span(file.leaves).subspan(dict.first_leaf, dict.leaf_count)) {
    std::optional<NestingPath> path = new_path_of(leaf);
    const auto steps_within = std::ssize(leaf.path) - std::ssize(dict.path);
    if (!path || std::ssize(*path) < steps_within) continue;
    path->erase(path->end() - steps_within, path->end());
    ++votes[*path];
  }
  if (votes.empty()) return std::nullopt;
  return std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
}

Value OriginalForms::finish(Nest& nest) {
  std::map<NestingPath, Refill> refills;
  std::vector<std::pair<Value, Value>> merges;
  for (File& file : files_) {
    for (const DictOfClass& dict : file.dicts) {
      const std::optional<NestingPath> path = new_path_of(file, dict);
      if (!path || nest.find(*path) == nullptr) continue;
      if (!entries_.empty()) {
        follow_modules(dict, file.leaves, *path, document_,
                       [&](const Leaf& leaf) { return new_path_of(leaf); });
      }
      Refill refill(dict.value, document_);
      pickle::Values* attributes = attribute_items(dict.value);
      if (attributes != nullptr && job_.edits.is_selected &&
          !job_.edits.is_selected(name_of_attributes(dict.path))) {
        for (size_t end = attributes->size(); end > 0; end -= 2) {
          if (!holds_tensors((*attributes)[end - 1], file.archive.budget())) continue;
          const auto after = attributes->begin() + static_cast<int64_t>(end);
          attributes->erase(after - 2, after);
        }
      }
      const auto [first, is_new] = refills.try_emplace(*path, std::move(refill));
      if (!is_new) merges.emplace_back(first->second.dict, dict.value);
      file.kept.push_back(dict.value);
    }
    // The dicts are empty by now, so only the storages of attributes are taken over.
    archives_.adopt_values(file.archive, document_.make(Kind::tuple, file.kept), file.name,
                           /*blanks_unviewed=*/job_.edits.is_selected != nullptr);
  }
  for (const auto& [into, from] : merges) merge_attributes(into, from);
  // Backwards, so that each dict is filled after those inside it.
  for (auto refill = refills.rbegin(); refill != refills.rend(); ++refill) {
    refill->second.fill(*nest.find(refill->first));
  }
  const Value root = nest.root();
  const bool stays_bare = has_bare_root_ && root.is(Kind::dict) && root.items().size() == 2 &&
                          root.items()[0].is_text(kBareRootKey);
  return stays_bare ? root.items()[1] : root;
}

}  // namespace shardkit::torch_save
