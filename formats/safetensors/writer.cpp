#include <algorithm>
#include <set>

#include "formats/safetensors/safetensors.hpp"
#include "lib/base/text.hpp"
#include "lib/format/training_state.hpp"

namespace shardkit::safetensors {
namespace {

/// The keys of the objects that stand for a model's tensors which were saved without their values.
std::vector<std::string> weights_without_values(const StateDict& source,
                                                std::span<const Entry* const> objects) {
  std::set<std::string_view> valueless;
  for (const IndexFinding& found : source.findings()) {
    if (!has_code(found.finding, Code::no_data)) continue;
    valueless.insert(found.scope.keys.begin(), found.scope.keys.end());
  }
  TrainingState state;
  std::vector<std::string> keys;
  for (const Entry* object : objects) {
    if (valueless.contains(object->stored_key()) && !state.has(*object)) {
      keys.push_back(object->key);
    }
  }
  return keys;
}

void leave_out_objects(const WriteJob& job, std::span<const Entry* const> objects,
                       Purpose purpose) {
  std::vector<std::string> keys;
  for (const Entry* object : objects) keys.push_back(object->stored_key());
  job.key_actions.leave_out("safetensors holds only tensors", std::move(keys));
  job.warnings.warn_of_keys(
      Code::unplaced,
      "safetensors holds only plain tensors, so the weights inside these objects are left out, "
      "which --to torch would keep",
      objects_with_weights(job.state_dict(), objects, job.source.runtime()));
  if (purpose != Purpose::model) return;
  job.warnings.warn_of_keys(Code::unplaced,
                            "these tensors were saved without values, so the model will lack them",
                            weights_without_values(job.state_dict(), objects));
}

}  // namespace

int64_t written_bytes(const WriteJob& job, const Entry& entry) {
  return volume(entry.shape) * element_bytes(job.dtype(entry));
}

std::vector<const Entry*> writable_tensors(const WriteJob& job, Purpose purpose) {
  std::vector<const Entry*> tensors;
  std::vector<const Entry*> objects;
  std::vector<std::string> state_keys;
  TrainingState state;
  for (const Entry& entry : job.state_dict().entries()) {
    if (!entry.is_tensor) {
      objects.push_back(&entry);
      continue;
    }
    if (purpose == Purpose::model && state.has(entry)) {
      state_keys.push_back(entry.stored_key());
      continue;
    }
    const std::string why =
        job.source.storage_layout_of(entry).is_foreign()
            ? "it is a " + printable(job.source.storage_layout_of(entry).foreign_type)
            : why_unwritable(entry);
    if (!why.empty()) {
      throw_cannot_run(
          "safetensors cannot hold {}: {}; leave it out with --exclude, or use --to torch",
          quote(entry.key), why);
    }
    tensors.push_back(&entry);
  }
  if (tensors.empty()) {
    throw_cannot_run("there is nothing to write: {}",
                     state_keys.empty() ? "safetensors holds only tensors, and no key is one"
                                        : "all of the tensors are training state");
  }
  job.key_actions.leave_out("they are training state", std::move(state_keys));
  leave_out_objects(job, objects, purpose);
  return tensors;
}

Metadata metadata_of(const StateDict& source) {
  const auto* extras = dynamic_cast<const MetadataExtras*>(source.origin().extras.get());
  return extras != nullptr ? extras->metadata : Metadata();
}

void add_file(CopyPlan& plan, const WriteJob& job, std::string name,
              std::vector<const Entry*> tensors, Metadata metadata) {
  // The format allows no padding, so only this order keeps every tensor aligned for mmap.
  std::stable_sort(tensors.begin(), tensors.end(), [&](const Entry* a, const Entry* b) {
    return element_bytes(job.dtype(*a)) > element_bytes(job.dtype(*b));
  });
  std::vector<EntryInfo> listed;
  for (const Entry* entry : tensors) {
    listed.push_back({.key = entry->key, .dtype = job.dtype(*entry), .shape = entry->shape});
  }
  metadata.emplace("format", "pt");

  const uint32_t file = plan.add_file(std::move(name));
  plan.append(file, encode_header(listed, metadata));
  for (const Entry* entry : tensors) {
    plan.add_item(*entry, job.dtype(*entry)).boxes = whole_box_list(entry->shape);
    plan.append_slot(file, written_bytes(job, *entry));
  }
}

}  // namespace shardkit::safetensors
