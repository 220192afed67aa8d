#include "lib/jobs/open.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "lib/format/registry.hpp"
#include "lib/io/file.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/jobs/steps/parts.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/transform/copy_keys.hpp"
#include "lib/transform/rename.hpp"
#include "lib/transform/select.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {

StateDict read_checkpoint(std::span<const Location> locations, const Resources& resources) {
  StateDictBuilder builder;
  for (const Location& location : locations) {
    builder.add_origin({.path = location.path,
                        .folder = location.folder,
                        .format = std::string(location.format->traits().name)});
    location.format->read(builder, {.file = location.file, .threads = thread_count(resources)});
  }
  return std::move(builder).finish();
}

std::optional<StateDict> apply_key_options(const StateDict& stored, const OpenOptions& options) {
  std::optional<StateDict> changed;
  const auto so_far = [&]() -> const StateDict& { return changed ? *changed : stored; };
  if (!options.flat_params.empty()) {
    changed = unflatten(
        stored, parse_flat_params(options.flat_params, read_text_file(options.flat_params)));
  }
  std::optional<StateDict> selected;
  if (!options.include.empty() || !options.exclude.empty()) {
    selected = select_entries(so_far(), options.include, options.exclude);
  }
  if (!options.copy.empty()) {
    selected = copy_entries(so_far(), selected ? *selected : so_far(), options.copy);
  }
  if (selected) changed = std::move(selected);
  if (!options.rename.empty()) changed = rename_entries(so_far(), options.rename);
  return changed;
}

void require_copied_keys(std::span<const StateDict* const> stored, const OpenOptions& options) {
  if (options.copy.empty()) return;
  // The keys may be among those that only unflattening shows.
  std::deque<StateDict> unflattened;
  std::vector<const StateDict*> searched(stored.begin(), stored.end());
  for (const StateDict*& one : searched) {
    if (options.flat_params.empty() || std::ranges::none_of(one->entries(), is_flat)) continue;
    one = &unflattened.emplace_back(
        apply_key_options(*one, {.flat_params = options.flat_params}).value());
  }
  require_keys_to_copy(searched, options.copy);
}

StateDict read_selected(const Location& location, const OpenOptions& options,
                        const Resources& resources) {
  StateDict stored = read_checkpoint({&location, 1}, resources);
  require_copied_keys(std::array{&std::as_const(stored)}, options);
  std::optional<StateDict> changed = apply_key_options(stored, options);
  if (names_a_model(options)) {
    return registry().models->view(changed ? *changed : stored, stored, options,
                                   Runtime{resources});
  }
  return changed ? std::move(*changed) : std::move(stored);
}

StateDict open_at(const std::string& path, const OpenOptions& options, const Runtime& runtime) {
  const StepLocation step = locate_step(store_for(path, runtime), path);
  if (!step.main && names_a_model(options)) {
    return *choose_weights_part(open_step_at(step, options, runtime), runtime).state_dict;
  }
  if (!step.main) throw_name_one_of(open_step_at(step, {}, runtime));
  return read_selected(*step.main, options, runtime);
}

std::shared_ptr<const StateDict> open_checkpoint(const std::string& path,
                                                 const OpenOptions& options) {
  return std::make_shared<StateDict>(open_at(path, options, Runtime{options.resources}));
}

}  // namespace shardkit
