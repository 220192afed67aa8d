#include <algorithm>

#include "formats/safetensors/safetensors.hpp"
#include "lib/base/text.hpp"

namespace shardkit::safetensors {

int64_t written_bytes(const WriteJob& job, const Entry& entry) {
  return volume(entry.shape) * element_bytes(job.dtype(entry));
}

std::vector<const Entry*> writable_tensors(const WriteJob& job) {
  std::vector<const Entry*> tensors;
  std::vector<std::string> objects;
  for (const Entry& entry : job.state_dict().entries()) {
    if (!entry.is_tensor) {
      objects.push_back(entry.key);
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
  const auto* extras = dynamic_cast<const MetadataExtras*>(job.state_dict().origin().extras.get());
  Metadata metadata = extras != nullptr ? extras->metadata : Metadata();
  metadata.emplace("format", "pt");

  const uint32_t file = plan.add_file(std::move(name));
  plan.append(file, encode_header(listed, metadata));
  for (const Entry* entry : tensors) {
    plan.add_item(*entry, job.dtype(*entry)).boxes = whole_box_list(entry->shape);
    plan.append_slot(file, written_bytes(job, *entry));
  }
}

}  // namespace shardkit::safetensors
