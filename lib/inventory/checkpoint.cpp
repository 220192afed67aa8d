#include "lib/inventory/checkpoint.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/inventory/own_files.hpp"
#include "lib/inventory/pieces.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/flat_params.hpp"

namespace shardkit {
namespace {

using Parts = std::vector<const Part*>;

Parts all_parts_of(const Inventory& step) {
  Parts parts;
  for (const Part& part : step.parts) parts.push_back(&part);
  return parts;
}

template <class Test>
Parts parts_where(Parts parts, const Test& test) {
  std::erase_if(parts, [&](const Part* part) { return !test(*part); });
  return parts;
}

/// Keeps those that pass the test, unless none does.
template <class Test>
void prefer(Parts& parts, const Test& test) {
  if (parts.size() < 2) return;
  if (Parts passed = parts_where(parts, test); !passed.empty()) parts = std::move(passed);
}

[[noreturn]] void throw_several(const Checkpoint& checkpoint, const Parts& parts) {
  refuse_pieces(checkpoint, parts);
  const Inventory& step = checkpoint.inventory();
  std::vector<std::string> paths;
  for (const Part* part : parts) paths.push_back(part->location.path);
  if (std::ranges::count(parts, PartKind::per_rank, &Part::kind) == std::ssize(parts)) {
    throw_cannot_run("{} holds a file for each rank, under names that shardkit cannot join: {}",
                     printable(step.path), summarize_keys(paths));
  }
  throw_cannot_run("{} holds {}; name one of {}", printable(step.path),
                   count_of(std::ssize(parts), "checkpoint"), summarize_keys(paths));
}

/// The view of a part of one file. A sound file that the reader would take for a damaged one gets a
/// refusal.
PartView view_of_one_file(const Inventory& step, const Part& part,
                          const std::shared_ptr<const StateDict>& state_dict,
                          const Runtime& runtime) {
  const auto is_alike = [&](const Part& other) {
    return &other != &part && Name(other.name).unnumbered() == Name(part.name).unnumbered();
  };
  for (const Finding& finding : check_structure(*state_dict, runtime).errors()) {
    if (has_code(finding, Code::limit)) return {.refusal = finding.message};
    if (has_code(finding, Code::gap) && std::ranges::any_of(step.parts, is_alike)) {
      return {
          .refusal =
              "it holds one rank's shards; name this file to read it with those of the other ranks",
          .holds_one_ranks_shards = true};
    }
  }
  return {state_dict, state_dict};
}

/// The view that is kept for the part, or else a new one from `make`. The first few parts stay, and
/// so does the latest, since a job mostly asks for one part many times in a row.
template <class Make>
PartView kept_or_made(std::vector<std::pair<const Part*, PartView>>& kept, const Part& part,
                      const Make& make) {
  for (const auto& [known, view] : kept) {
    if (known == &part) return view;
  }
  PartView view = make();
  if (kept.size() > kMostPartsKeptOpen) kept.pop_back();
  kept.emplace_back(&part, view);
  return view;
}

}  // namespace

Checkpoint::Checkpoint(Inventory inventory, const OpenOptions& options, Runtime runtime)
    : inventory_(std::move(inventory)), runtime_(std::move(runtime)), request_{.keys = options} {
  if (!options.flat_params.empty()) {
    request_.flat_units = std::make_shared<std::vector<FlatUnit>>(
        parse_flat_params(options.flat_params, read_text_file(options.flat_params)));
  }
  TransformRequest of_keys = request_;
  of_keys.keys.model.clear();
  of_keys.keys.mapping.clear();
  key_transforms_ = list_transforms(of_keys);
}

const Part* Checkpoint::joined_part() const {
  const std::lock_guard lock(mutex_);
  if (!has_sought_pieces_) joined_part_ = find_joined_part(*this, runtime_);
  has_sought_pieces_ = true;
  return joined_part_ ? &*joined_part_ : nullptr;
}

PartView Checkpoint::stored(const Part& part) const {
  if (part.state_dict) return {part.state_dict, part.state_dict};
  if (part.refusal) return {.refusal = *part.refusal};
  const std::lock_guard lock(mutex_);
  if (part.joiner != nullptr) {
    if (!joined_) joined_ = read_joined_part(*this, part, runtime_);
    return *joined_;
  }
  return kept_or_made(stored_, part, [&]() -> PartView {
    std::shared_ptr<const StateDict> state_dict;
    const std::optional<std::string> refusal =
        refusal_of([&] { state_dict = read_part(part.location, part.role, runtime_); });
    if (refusal) return {.refusal = *refusal};
    if (part.is_one_file) return view_of_one_file(inventory_, part, state_dict, runtime_);
    return {state_dict, state_dict};
  });
}

PartView Checkpoint::selected(const Part& part) const {
  const std::lock_guard lock(mutex_);
  return kept_or_made(selected_, part,
                      [&] { return apply_transforms(key_transforms_, stored(part), runtime_); });
}

PartView Checkpoint::view(const Part& part) const {
  if (!names_a_model(options()) || &part != &weights()) return selected(part);
  const std::lock_guard lock(mutex_);
  if (!model_) {
    TransformRequest request = request_;
    request.own_files = own_files_of(inventory_, part);
    model_ = apply_transforms(list_transforms(request), stored(part), runtime_);
  }
  return *model_;
}

PartView Checkpoint::readable_view(const Part& part) const {
  PartView readable = view(part);
  if (readable.shown) return readable;
  throw Error(cannot_read(part, readable));
}

std::vector<const Part*> Checkpoint::narrow_candidates() const {
  Parts parts = all_parts_of(inventory_);
  // A damaged part counts too, since it may have had the keys, and choosing it reports the damage.
  const auto may_have = [&](const auto& is_wanted) {
    return [&](const Part& part) {
      const std::shared_ptr<const StateDict> shown = selected(part).shown;
      return !shown || shown->incomplete() || std::ranges::any_of(shown->entries(), is_wanted);
    };
  };
  const auto any_key = [](const Entry&) { return true; };
  const auto any_tensor = [](const Entry& entry) { return entry.is_tensor; };
  const auto has_weights = [](const Part& part) { return part.role == PartRole::weights; };
  // Only globs that ask for keys which the weights lack lead to another part.
  if (options().include.empty()) prefer(parts, has_weights);
  if (parts.size() > 1 && (!options().include.empty() || !options().exclude.empty())) {
    Parts with_keys = parts_where(parts_where(parts, has_weights), may_have(any_key));
    if (with_keys.empty()) {
      with_keys = parts_where(
          parts, [&](const Part& part) { return selected(part).shown && may_have(any_key)(part); });
    }
    if (with_keys.empty()) return {parts[0]};
    parts = std::move(with_keys);
  }
  prefer(parts, [](const Part& part) { return part.may_hold_weights(); });
  if (std::ranges::count(parts, PartKind::piece, &Part::kind) > 0) return parts;
  prefer(parts, may_have(any_tensor));
  prefer(parts,
         [](const Part& part) { return part.kind != PartKind::per_rank || !part.is_one_file; });
  return parts;
}

const std::vector<const Part*>& Checkpoint::candidates_for_weights() const {
  const std::lock_guard lock(mutex_);
  if (candidates_.empty()) candidates_ = narrow_candidates();
  return candidates_;
}

const Part* Checkpoint::find_weights() const {
  const Parts& parts = candidates_for_weights();
  return parts.size() == 1 && parts[0]->kind != PartKind::piece ? parts[0] : nullptr;
}

const Part& Checkpoint::weights() const {
  if (const Part* part = joined_part()) return *part;
  if (const Part* part = find_weights()) return *part;
  throw_several(*this, candidates_for_weights());
}

/// Pieces that cannot be joined must not stand in the way of another part's key.
bool Checkpoint::joined_part_has(const std::string& key) const {
  bool has_key = false;
  refusal_of([&] { has_key = view(*joined_part()).shown->find(key) != nullptr; });
  return has_key;
}

const Part& Checkpoint::part_with_key(const std::string& key) const {
  const Part* joined = names_a_model(options()) ? nullptr : joined_part();
  if (joined != nullptr && joined_part_has(key)) return *joined;
  const Part* of_weights = names_a_model(options()) ? &weights() : find_weights();
  if (joined != nullptr) of_weights = nullptr;
  if (of_weights != nullptr) {
    const std::shared_ptr<const StateDict> shown = view(*of_weights).shown;
    if (shown && (shown->find(key) != nullptr || shown->incomplete())) return *of_weights;
  }
  const std::lock_guard lock(mutex_);
  if (const auto known = other_keys_.find(key); known != other_keys_.end()) return *known->second;
  const Parts with_key = parts_where(all_parts_of(inventory_), [&](const Part& part) {
    const std::shared_ptr<const StateDict> shown = view(part).shown;
    return shown && shown->find(key) != nullptr;
  });
  // If the key may be of the model, the reason why that cannot be joined is the answer.
  if (joined != nullptr &&
      (with_key.empty() || std::ranges::count(joined->pieces, with_key[0]) > 0)) {
    static_cast<void>(view(*joined));
    if (with_key.empty()) return *joined;
    if (with_key.size() > 1) {
      throw_cannot_run(
          "several model-parallel pieces have {}, which is no key of the joined model; name one "
          "file",
          quote(key));
    }
  }
  refuse_pieces(*this, with_key);
  if (with_key.size() > 1) throw_several(*this, with_key);
  if (!with_key.empty()) return *(other_keys_[key] = with_key[0]);
  if (of_weights != nullptr) return *of_weights;
  throw_cannot_run("no part of {} has the key {}", printable(inventory_.path), quote(key));
}

Runtime runtime_for(const Checkpoint& source, const Resources& resources, Team* team) {
  return with_latency(make_runtime(resources, team), source.inventory().folder.requests().latency);
}

std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                  const OpenOptions& options,
                                                  const Runtime& runtime,
                                                  std::shared_ptr<const Store> store) {
  if (!store) store = store_for(path, runtime);
  Finder finder;
  Inventory step = take_inventory(finder.locate_step(store, path), finder, runtime);
  if (step.parts.empty()) {
    throw_cannot_run("{} holds no checkpoint{}", printable(step.path),
                     step.unread.empty()
                         ? ""
                         : fmt::format("; as for {}, {}", printable(step.unread[0].file.value()),
                                       step.unread[0].message));
  }
  return std::make_shared<Checkpoint>(std::move(step), options, runtime);
}

std::shared_ptr<const Checkpoint> open_checkpoint(const std::string& path,
                                                  const OpenOptions& options) {
  return open_checkpoint(path, options, Runtime{options.resources});
}

const std::string& step_path(const Checkpoint& checkpoint) { return checkpoint.inventory().path; }

std::string cannot_read(const Part& part, const PartView& view) {
  return fmt::format("cannot read {}: {}", printable(part.location.path), view.refusal);
}

void refuse_pieces(const Checkpoint& checkpoint, std::span<const Part* const> parts) {
  std::vector<std::string> names;
  for (const Part* part : parts) {
    if (part->kind == PartKind::piece) names.push_back(part->name);
  }
  if (names.empty()) return;
  throw_cannot_run(
      "{} holds the model-parallel pieces of one model, which {}: {}",
      printable(step_path(checkpoint)),
      checkpoint.joined_part() != nullptr
          ? "cannot be cut for other ranks, though `shardkit convert` joins their weights"
          : "shardkit can check but cannot join",
      summarize_keys(names));
}

void warn_of_opening(const PartView& view, UnmatchedInAll& unmatched, Findings& warnings) {
  for (const Finding& warning : opening_warnings(*view.shown)) warnings.add(warning);
  unmatched.add_part(view.unmatched);
}

}  // namespace shardkit
