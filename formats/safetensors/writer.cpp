#include "formats/safetensors/writer.hpp"

#include <algorithm>

#include "formats/safetensors/hugging_face.hpp"
#include "formats/safetensors/reader.hpp"
#include "lib/text/format.hpp"

namespace shardkit::safetensors {
namespace {

int64_t written_bytes(const WriteJob& job, const Entry& entry) {
  return volume(entry.shape) * element_bytes(job.dtype(entry));
}

std::vector<const Entry*> writable_tensors(const WriteJob& job) {
  std::vector<const Entry*> tensors;
  std::vector<std::string> objects;
  for (const Entry& entry : job.checkpoint().entries) {
    if (!entry.is_tensor) {
      objects.push_back(entry.key);
      continue;
    }
    const std::string why = job.is_foreign(entry)
                                ? "it is a " + printable(job.header(entry).foreign_type)
                                : obstacle(entry);
    if (!why.empty()) {
      throw_cannot_run(
          "safetensors cannot hold {}: {}; leave it out with --exclude, or use --to torch",
          quote(entry.key), why);
    }
    tensors.push_back(&entry);
  }
  if (tensors.empty()) {
    throw_cannot_run(
        "there is nothing to write: safetensors holds only tensors, and no key is one");
  }
  job.warnings.warn_of_keys(
      Code::dropped,
      fmt::format("safetensors holds only tensors, so {} {} left out",
                  count_of(std::ssize(objects), "value"), objects.size() == 1 ? "is" : "are"),
      objects);
  return tensors;
}

void add_file(CopyPlan& plan, const WriteJob& job, std::string name,
              std::vector<const Entry*> tensors) {
  // The format allows no padding, so only this order keeps every tensor aligned for mmap.
  std::stable_sort(tensors.begin(), tensors.end(), [&](const Entry* a, const Entry* b) {
    return element_bytes(job.dtype(*a)) > element_bytes(job.dtype(*b));
  });
  std::vector<EntryInfo> listed;
  for (const Entry* entry : tensors) {
    listed.push_back({.key = entry->key, .dtype = job.dtype(*entry), .shape = entry->shape});
  }
  const auto* carried = dynamic_cast<const CarriedMetadata*>(job.checkpoint().carried.get());
  Metadata metadata = carried != nullptr ? carried->metadata : Metadata();
  metadata.emplace("format", "pt");

  const uint32_t file = plan.add_file(std::move(name));
  plan.append(file, encode_header(listed, metadata));
  for (const Entry* entry : tensors) {
    plan.add_item(*entry, job.dtype(*entry)).boxes = whole_box_list(entry->shape);
    plan.append_slot(file, written_bytes(job, *entry));
  }
}

}  // namespace

CopyPlan plan_file(const WriteJob& job) {
  CopyPlan plan;
  add_file(plan, job, "", writable_tensors(job));
  return plan;
}

CopyPlan plan_hugging_face(const WriteJob& job, int64_t max_shard_bytes) {
  std::vector<std::vector<const Entry*>> shards(1);
  int64_t shard_bytes = 0;
  int64_t total_bytes = 0;
  for (const Entry* entry : writable_tensors(job)) {
    const int64_t bytes = written_bytes(job, *entry);
    if (!shards.back().empty() && shard_bytes + bytes > max_shard_bytes) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().push_back(entry);
    shard_bytes += bytes;
    total_bytes += bytes;
  }

  CopyPlan plan;
  WeightMap weight_map;
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    const std::string name =
        fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    for (const Entry* entry : shards[shard]) weight_map.emplace_back(entry->key, name);
    add_file(plan, job, name, shards[shard]);
  }
  plan.append(plan.add_file("model.safetensors.index.json"),
              encode_weight_index(weight_map, total_bytes));
  plan.add_side_files(model_files(job.checkpoint()));
  return plan;
}

}  // namespace shardkit::safetensors
