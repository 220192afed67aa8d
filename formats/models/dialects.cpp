#include "formats/models/dialects.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "formats/models/settings_check.hpp"
#include "formats/models/transfer.hpp"
#include "formats/models/vocabulary.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// Higher is better. Misfits alone would favour a dialect that has few names, and finds none.
std::tuple<bool, size_t, int64_t> merit_of(const Fit& fit) {
  const size_t found = used_entries(fit).size();
  return {found > 0 && fit.misfits() == 0, found, -static_cast<int64_t>(fit.misfits())};
}

DialectFit apply_dialect(const Mapping& mapping, const Framework& framework, const Dialect& dialect,
                         const ModelSettings& settings) {
  Scope scope(mapping, framework, dialect, settings);
  return {&framework, &dialect, apply_config(framework, dialect, scope)};
}

/// A framework that keeps most names shows itself by the few tensors that it has rules for.
std::optional<DialectFit> find_partial_dialect(std::span<const Weight> weights,
                                               const Mapping& mapping,
                                               const ModelSettings& settings) {
  // Each framework's first dialect comes before any second one, so that a further dialect in a
  // built-in file does not take the keys from a file that includes it.
  std::multimap<size_t, const Framework*> by_position;
  for (const Framework& framework : mapping.frameworks) {
    if (!framework.keeps_the_rest) continue;
    for (size_t i = 0; i < framework.dialects.size(); ++i) by_position.emplace(i, &framework);
  }
  for (const auto& [position, framework] : by_position) {
    DialectFit tried = apply_dialect(mapping, *framework, framework->dialects[position], settings);
    if (tried.correspondence.stored.empty() || tried.correspondence.has_holes) continue;
    tried.fit = fit_weights(weights, tried.correspondence.stored);
    if (tried.fit.missing.empty()) return tried;
  }
  return std::nullopt;
}

/// The rows of a vocabulary that is shorter than the config's in each tensor that has it. A job may
/// size its vocabulary by the tokenizer, and the config may count more padding.
std::optional<int64_t> find_shorter_vocabulary(const DialectFit& found, const Json& config) {
  const std::optional<int64_t> size = vocabulary_size_of(config);
  if (!size) return std::nullopt;
  std::set<int64_t> lengths;
  for (size_t i = 0; i < found.fit.found.size(); ++i) {
    const NamedTensor& wanted = found.correspondence.stored[i];
    for (const Entry* entry : found.fit.found[i]) {
      for (const size_t dim : wanted.padded_dims) {
        if (dim < entry->shape.size() && wanted.shape[dim] == *size) {
          lengths.insert(entry->shape[dim]);
        }
      }
    }
  }
  const int64_t rows = lengths.size() == 1 ? *lengths.begin() : 0;
  // A half or a quarter of the rows is what one tensor-parallel rank has.
  if (rows == 0 || rows > *size || *size % rows == 0) return std::nullopt;
  return rows;
}

/// Sizes the tensors by the job's vocabulary. The output's config then follows them, as it does for
/// a job with transformers' own names.
void follow_shorter_vocabulary(DialectFit& found, const Mapping& mapping, ModelSettings settings) {
  const std::optional<int64_t> rows = find_shorter_vocabulary(found, settings.config);
  if (!rows) return;
  set_vocabulary_size(settings.config, *rows);
  Correspondence resized =
      apply_dialect(mapping, *found.framework, *found.dialect, settings).correspondence;
  if (std::ranges::equal(resized.stored, found.correspondence.stored, {}, &NamedTensor::names,
                         &NamedTensor::names)) {
    found.correspondence = std::move(resized);
  }
}

}  // namespace

std::vector<NamedTensor> tensors_of_family(const Mapping& mapping, const ModelSettings& settings) {
  for (const Framework& framework : mapping.frameworks) {
    if (framework.keeps_the_rest) continue;
    for (const Dialect& dialect : framework.dialects) {
      DialectFit applied = apply_dialect(mapping, framework, dialect, settings);
      if (!applied.correspondence.hf.empty()) return std::move(applied.correspondence.hf);
    }
  }
  return {};
}

std::optional<DialectFit> find_dialect(std::span<const Weight> weights, const Mapping& mapping,
                                       const ModelSettings& settings, size_t tensor_count,
                                       const Fit& by_own_names) {
  std::optional<DialectFit> best;
  auto best_merit = merit_of(by_own_names);
  for (const Framework& framework : mapping.frameworks) {
    for (const Dialect& dialect : framework.dialects) {
      if (framework.keeps_the_rest || std::get<bool>(best_merit)) break;
      DialectFit tried = apply_dialect(mapping, framework, dialect, settings);
      // A model cannot be saved in a dialect whose rules leave out some of its tensors.
      if (tried.correspondence.has_holes || tried.correspondence.hf.size() < tensor_count) continue;
      tried.fit = fit_weights(weights, tried.correspondence.stored);
      const auto merit = merit_of(tried.fit);
      if (std::get<size_t>(merit) == 0 || merit <= best_merit) continue;
      best_merit = merit;
      best = std::move(tried);
    }
  }
  return best ? std::move(best) : find_partial_dialect(weights, mapping, settings);
}

StateDict undo_dialect(const StateDict& source, DialectFit found, const Mapping& mapping,
                       const ModelSettings& settings, const std::string& subject,
                       Accounts& accounts, const Runtime& runtime) {
  for (Finding& finding : judge_settings(mapping, *found.framework, *found.dialect, settings)) {
    // A job that only reads shows no finding of a write.
    if (!accounts.is_for_writer() && code_of(finding).is_loss) {
      finding = make_finding(Code::unverified, {.message = finding.message});
    }
    accounts.report(std::move(finding));
  }
  follow_shorter_vocabulary(found, mapping, settings);
  Fit& fit = found.fit;
  StateDictBuilder builder = start_with_weights_of(source, fit, runtime);
  std::set<const Entry*> used = used_entries(fit);
  std::vector<Weight> kept;
  if (found.framework->keeps_the_rest) kept = std::exchange(fit.extra, {});
  require_exact_fit(
      fit, fmt::format("{} as {} saves it", subject, printable(found.framework->name)), accounts);
  transfer(source, found.correspondence, fit, Direction::to_hf, accounts, runtime, builder);
  add_under_their_names(kept, builder);
  for (const Weight& weight : kept) used.insert(weight.entry);

  // A user's own mapping may be for a framework that pads in any way.
  const bool is_built_in = std::ranges::any_of(
      built_in_families(), [&](const Mapping& one) { return &one == &mapping; });
  for (size_t i = 0; i < fit.found.size(); ++i) {
    if (fit.found[i].empty()) continue;
    accounts.cut_rows(*fit.found[i][0], found.correspondence.stored[i], is_built_in);
  }
  accounts.sort_the_rest(source, used, runtime);
  return std::move(builder).finish();
}

}  // namespace shardkit::models
