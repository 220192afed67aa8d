#include "formats/models/conversion.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "formats/models/saved_names/converter.hpp"
#include "formats/models/transfer.hpp"
#include "lib/check/index_check.hpp"
#include "lib/transform/select.hpp"

namespace shardkit::models {
namespace {

using saved_names::Assembly;
using saved_names::Conversion;

/// Adds the tensors that `conversion` makes to `made.stored`. Its input is `made.hf`.
void add_converted(Conversion& conversion, Correspondence& made) {
  for (size_t i = 0; i < conversion.names.size(); ++i) {
    for (Assembly::Piece& piece : conversion.tensors[i].pieces) {
      made.links.push_back({made.stored.size(), piece.source, std::move(piece.sizes),
                            std::move(piece.to), std::move(piece.from)});
    }
    made.stored.push_back({.names = {std::move(conversion.names[i])},
                           .shape = std::move(conversion.tensors[i].shape)});
  }
}

/// `hf` is the input, and `stored` what becomes of it, in the same order.
Correspondence link_conversions(std::span<const NamedTensor> input,
                                std::vector<Conversion> conversions) {
  std::vector<Conversion*> conversion_of(input.size());
  for (Conversion& conversion : conversions) {
    for (const size_t source : conversion.sources) conversion_of[source] = &conversion;
  }
  Correspondence made{.hf = {input.begin(), input.end()}};
  for (size_t i = 0; i < input.size(); ++i) {
    if (conversion_of[i] == nullptr) {
      Conversion same{.names = {""}, .tensors = {Assembly::whole(i, input[i].shape)}};
      add_converted(same, made);
      made.stored.back() = input[i];
    } else if (conversion_of[i]->sources[0] == i) {
      add_converted(*conversion_of[i], made);
    }
  }
  return made;
}

}  // namespace

Correspondence conversion_on_load(const Json& config, std::span<const NamedTensor> saved) {
  return link_conversions(saved, saved_names::convert_for_load(config, saved));
}

Correspondence conversion_on_save(const Json& config, std::span<const NamedTensor> in_memory) {
  Correspondence made =
      link_conversions(in_memory, saved_names::convert_for_save(config, in_memory));
  std::swap(made.stored, made.hf);
  for (Link& link : made.links) {
    std::swap(link.stored, link.hf);
    std::swap(link.in_stored, link.in_hf);
  }
  return made;
}

StateDict as_in_memory(const StateDict& saved, const Json& config, const Runtime& runtime) {
  std::vector<NamedTensor> tensors;
  for (const Entry& entry : saved.entries()) {
    if (entry.is_tensor && !entry.unusable()) {
      tensors.push_back({.names = {entry.key}, .shape = entry.shape});
    }
  }
  std::vector<Conversion> conversions = saved_names::convert_for_load(config, tensors);
  if (conversions.empty()) return saved;

  Correspondence changes{.hf = std::move(tensors)};
  Fit fit{.found = std::vector<std::vector<const Entry*>>(changes.hf.size())};
  std::set<std::string_view> changed;
  for (Conversion& conversion : conversions) {
    for (const size_t source : conversion.sources) {
      const Entry& entry = saved.entry(changes.hf[source].names[0]);
      fit.found[source] = {&entry};
      changed.insert(entry.key);
    }
    add_converted(conversion, changes);
  }
  const auto is_changed = [&](const std::string& key) { return changed.contains(key); };
  check_index(select_keys(saved, is_changed), runtime).require_no_errors();

  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(saved);
  builder.keep_findings_of(saved);
  for (const Entry& entry : saved.entries()) {
    if (!is_changed(entry.key)) builder.add_entry(entry);
  }
  Accounts accounts(nullptr);
  transfer(saved, changes, fit, Direction::from_hf, accounts, runtime, builder);
  return std::move(builder).finish();
}

}  // namespace shardkit::models
