#include "lib/format/training_state.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit {
namespace {

bool is_name_of_state(std::string_view text) {
  const Name name(text);
  return std::ranges::any_of(frameworks().words(WordList::state_key),
                             [&](const std::string& pattern) { return name.matches(pattern); }) ||
         std::ranges::any_of(frameworks().key_rules, [&](const KeyRule& rule) {
           return rule.role == EntryRole::optimizer_state && name.matches(rule.pattern);
         });
}

bool has_weights_inside(RecordReader& reader, const Entry& object) {
  const ChunkRef chunk{&object, 0};
  const std::unique_ptr<Readable> record = read_whole_record(reader, chunk);
  const bool has_weights = with_file_context(reader.source().state_dict(), chunk, [&] {
    const RecordContents contents = reader.parser_of(chunk).read_contents(*record);
    if (contents.has_quantized_tensors) return true;
    if (!contents.has_float_tensors) return false;
    const InnerFloats floats = reader.parser_of(chunk).find_inner_floats(*record);
    TrainingState state;
    return !floats.complete || std::ranges::any_of(floats.tensors, [&](const InnerTensor& tensor) {
      return !tensor.header.shape.empty() && !state.has_key(tensor.name);
    });
  });
  reader.drop_scratch();
  return has_weights;
}

}  // namespace

bool TrainingState::has(const Entry& entry) {
  if (entry.role == EntryRole::optimizer_state) return true;
  // A model has counters of its own, such as that of a batch norm.
  if (entry.role == EntryRole::counter && is_floating(entry.dtype) &&
      !parameter_and_slot(entry.key).empty()) {
    return true;
  }
  return has_key(entry.key);
}

bool TrainingState::has_key(std::string_view key) {
  // A module may have any name, and a job may keep its model inside its state.
  if (ends_like_a_parameter(key)) return false;
  while (!key.empty()) {
    const std::string_view name = key.substr(0, key.find('.'));
    key.remove_prefix(std::min(name.size() + 1, key.size()));
    if (std::ranges::all_of(name, is_digit)) continue;
    const auto [known, is_new] = known_names_.try_emplace(std::string(name));
    if (is_new) known->second = is_name_of_state(name);
    if (known->second) return true;
  }
  return false;
}

std::vector<std::string> objects_with_weights(const StateDict& state_dict,
                                              std::span<const Entry* const> objects,
                                              const Runtime& runtime) {
  TrainingState state;
  std::vector<const Entry*> unknown;
  for (const Entry* object : objects) {
    if (object->role == EntryRole::per_rank_state || state.has(*object)) continue;
    check_entry(state_dict, *object).require_no_errors();
    unknown.push_back(object);
  }
  if (unknown.empty()) return {};
  Source source(state_dict, runtime);
  PerWorker<RecordReader> readers(source.budget().workers);
  std::vector<char> has_weights(unknown.size());
  parallel_for(unknown.size(), source.budget().workers, [&](int worker, size_t i) {
    runtime.check_cancelled();
    has_weights[i] =
        static_cast<char>(has_weights_inside(readers.get(worker, source), *unknown[i]));
  });
  std::vector<std::string> keys;
  for (size_t i = 0; i < unknown.size(); ++i) {
    if (has_weights[i] != 0) keys.push_back(unknown[i]->key);
  }
  return keys;
}

}  // namespace shardkit
