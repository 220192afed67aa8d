#include "lib/write/average_checks.hpp"

#include <algorithm>

#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/quantization.hpp"
#include "lib/format/training_state.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {
namespace {

/// One source's codes mean nothing under the mean of all the sources' scales.
void refuse_quantized(const StateDict& source) {
  const std::vector<InQuantization> found = find_quantization(source.entries());
  const std::vector<std::string> keys = keys_where(source, [&](const Entry& entry) {
    return found[source.position_of(entry)] == InQuantization::codes && volume(entry.shape) > 0;
  });
  if (keys.empty()) return;
  throw_cannot_run(
      "in {}, each of these is quantized, and means nothing without its scales: {}; dequantise "
      "block-scaled fp8 or MXFP4 with --model, or leave them out with --exclude",
      printable(source.path()), summarize_keys(keys));
}

/// A key that belongs to one rank is excused, since the sources may have other numbers of ranks.
void require_keys_of(const StateDict& one, const StateDict& other) {
  const AveragedEntries averaged(one);
  const std::vector<std::string> lacking = keys_where(one, [&](const Entry& entry) {
    const Entry* match = other.find(entry.key);
    if (match == nullptr) return entry.role != EntryRole::per_rank_state || averaged.has(entry);
    if (match->shape != entry.shape || (averaged.has(entry) && !has_a_mean(*match))) {
      throw_cannot_run("{} is {} in {}, but {} in {}", quote(entry.key), describe_entry(entry),
                       printable(one.path()), describe_entry(*match), printable(other.path()));
    }
    return false;
  });
  if (lacking.empty()) return;
  throw_cannot_run(
      "{} lacks these keys of {}: {}; choose the keys to average with --include or --exclude",
      printable(other.path()), printable(one.path()), summarize_keys(lacking));
}

/// Whether the entry holds many parameters end to end, in an order that its job chose.
bool is_flat_array(const Entry& entry) { return is_flat(entry) || entry.traits().padded_to > 0; }

/// Where the entry's chunks begin, in order.
std::vector<Shape> cuts_of(const Entry& entry) {
  std::vector<Shape> cuts;
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    cuts.push_back(entry.boxes()[i].copy().offsets);
  }
  std::ranges::sort(cuts);
  return cuts;
}

/// Nothing but an equal layout shows that two flat arrays have the same parameter at each place.
void require_equal_flat_layouts(const StateDict& one, const StateDict& other) {
  const std::vector<std::string> keys = keys_where(one, [&](const Entry& entry) {
    const Entry* match = has_a_mean(entry) ? other.find(entry.key) : nullptr;
    return match != nullptr && is_flat_array(entry) && cuts_of(entry) != cuts_of(*match);
  });
  if (keys.empty()) return;
  throw_cannot_run(
      "{} and {} cut these flat arrays differently, so their elements may not be the same "
      "parameters': {}; leave them out with --exclude, or name the parameters with --flat-params",
      printable(one.path()), printable(other.path()), summarize_keys(keys));
}

/// The digest of each key's object. It is empty if the key is no object's.
std::vector<std::string> digest_objects(const StateDict& state_dict,
                                        std::span<const std::string> keys, const Runtime& runtime) {
  std::vector<std::string> digests(keys.size());
  Source source(state_dict, runtime);
  PerWorker<RecordReader> readers(source.budget().workers);
  parallel_for(keys.size(), source.budget().workers, [&](int worker, size_t index) {
    runtime.check_cancelled();
    const ChunkRef chunk{state_dict.find(keys[index]), 0};
    if (chunk.entry == nullptr || chunk.entry->is_tensor) return;
    if (state_dict.record(chunk.chunk().record).bare) return;
    RecordReader& reader = readers.get(worker, source);
    reader.drop_scratch();
    with_file_context(state_dict, chunk, [&] {
      const auto record = reader.plain(chunk, source.budget().request_bytes);
      digests[index] = reader.parser_of(chunk).value_digest(*record);
    });
  });
  return digests;
}

/// The objects, such as pickled modules and tuples, that hold weights and differ among the sources.
std::vector<std::string> find_hidden_weights(const WritePlan& plan, const StateDict& mean) {
  Runtime alone = without_progress(plan.runtime);
  alone.team = &solo_team();
  std::vector<const Entry*> objects;
  for (const Entry& entry : mean.entries()) {
    if (!entry.is_tensor) objects.push_back(&entry);
  }
  const std::vector<std::string> keys = objects_with_weights(mean, objects, alone);
  if (keys.empty()) return {};
  const std::vector<std::string> of_last = digest_objects(mean, keys, alone);
  std::set<std::string> differing;
  for (const WeightedSource& source : plan.recipe.transforms.earlier_sources) {
    with_path_context(*source.state_dict, [&] {
      const std::vector<std::string> of_source = digest_objects(*source.state_dict, keys, alone);
      for (size_t i = 0; i < keys.size(); ++i) {
        if (of_source[i] != of_last[i]) differing.insert(keys[i]);
      }
    });
  }
  return {differing.begin(), differing.end()};
}

bool have_equal_file(const Inventory& one, const Inventory& other, const std::string& name) {
  if (other.find_file(name) == nullptr) return false;
  const std::shared_ptr<const Readable> a = one.folder.open_existing(name);
  const std::shared_ptr<const Readable> b = other.folder.open_existing(name);
  if (a->size() != b->size()) return false;
  for (int64_t done = 0; done < a->size(); done += kMiB) {
    const ByteRange block{done, std::min(kMiB, a->size() - done)};
    if (a->read(block) != b->read(block)) return false;
  }
  return true;
}

/// The parts, such as a value head, that are copied with their weights and differ among the
/// sources.
std::vector<std::string> find_copied_weights(const WritePlan& plan) {
  std::set<std::string> copied;
  for (const FileAction& action : plan.actions) {
    if (action.kind == FileAction::Kind::copy) copied.insert(action.file);
  }
  const auto is_copied = [&](const std::string& name) { return copied.contains(name); };
  const auto differs = [&](const std::string& name) {
    return std::ranges::any_of(plan.recipe.other_sources, [&](const auto& other) {
      return !have_equal_file(plan.step(), other->inventory(), name);
    });
  };
  std::vector<std::string> labels;
  for (const Part& part : plan.step().parts) {
    if (&part == plan.parts[0].rewrite.part || std::ranges::none_of(part.files, is_copied)) {
      continue;
    }
    const std::shared_ptr<const StateDict> stored = plan.recipe.source.stored(part).stored;
    if (stored && std::ranges::any_of(stored->entries(), is_floating_weight) &&
        std::ranges::any_of(part.files, differs)) {
      labels.push_back(part.label());
    }
  }
  return labels;
}

}  // namespace

void require_averageable(std::span<const WeightedSource> earlier, const StateDict& last) {
  refuse_quantized(last);
  for (const WeightedSource& source : earlier) {
    refuse_quantized(*source.state_dict);
    require_keys_of(*source.state_dict, last);
    require_keys_of(last, *source.state_dict);
    require_equal_flat_layouts(*source.state_dict, last);
  }
  const AveragedEntries averaged(last);
  const auto is_averaged = [&](const Entry& entry) { return averaged.has(entry); };
  if (!last.entries().empty() && std::ranges::none_of(last.entries(), is_averaged)) {
    throw_cannot_run(
        "there is nothing to average: {} has no floating weights under keys of their own, or none "
        "was selected",
        printable(last.path()));
  }
}

void plan_unaveraged(WritePlan& plan) {
  if (!plan.recipe.transforms.weight) return;
  PartPlan& part = plan.parts.at(0);
  const StateDict& mean = part.state_dict();
  const AveragedEntries averaged(mean);
  const bool holds_objects = part.rewrite.format->traits().writes.value().holds_objects;
  part.view.key_actions.add(FileAction::Kind::copy,
                            fmt::format("the value is that of {}", printable(plan.step().path)),
                            keys_where(mean, [&](const Entry& entry) {
                              return (entry.is_tensor || holds_objects) && !averaged.has(entry);
                            }));
  plan.warnings.warn_of_keys(
      Code::averaged_optimizer,
      "optimizer state is averaged too, which no job would have had; to average only the weights, "
      "use --include",
      keys_where(mean, [&](const Entry& entry) {
        return entry.role == EntryRole::optimizer_state && averaged.has(entry);
      }));
  if (holds_objects) {
    plan.warnings.warn_of_keys(Code::unaveraged,
                               "the tensors inside these objects differ, and are the last source's",
                               find_hidden_weights(plan, mean));
  }
  plan.warnings.warn_of_keys(Code::unaveraged,
                             "the weights in these further parts differ, and are the last source's",
                             find_copied_weights(plan));
}

}  // namespace shardkit
