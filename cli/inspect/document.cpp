#include <cmath>

#include "cli/inspect/inspection.hpp"
#include "cli/json_output.hpp"
#include "lib/support/json.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit::cli {
namespace {

Json chunks_json(const Inspection& inspection, const Entry& entry) {
  Json list = Json::array();
  for_each_copy(entry, [&](ChunkRef chunk) {
    Json item = box_json(chunk.box());
    item["rank"] = chunk.chunk().rank;
    if (chunk.is_replica()) item["replica"] = true;
    if (const Record* record = inspection.record_of(chunk.chunk())) {
      const DataFile& file = inspection.checkpoint.files[record->file];
      item["file"] = file.name;
      if (!file.synthetic) {
        item["bytes"] = {{"offset", record->stored.offset}, {"length", record->stored.length}};
      }
    }
    list.push_back(std::move(item));
  });
  return list;
}

Json statistics_json(const Statistics& found) {
  const auto number = [&](double value) {
    return found.finite == 0 || std::isnan(value) ? Json() : number_json(value);
  };
  return {{"min", number(found.min)},   {"max", number(found.max)},
          {"mean", number(found.mean)}, {"std", number(found.standard_deviation())},
          {"nan", found.nans},          {"inf", found.infinities},
          {"zeros", found.zeros}};
}

Json entry_json(const Inspection& inspection, size_t position) {
  const Entry& entry = inspection.checkpoint.entries[position];
  Json item = {{"key", entry.key}};
  if (entry.is_tensor) {
    item["dtype"] = dtype_name(entry.dtype);
    item["shape"] = entry.shape;
    item["chunks"] = entry.chunks.size();
    item["bytes"] = entry.tensor_bytes();
  } else {
    item["bytes"] = entry.chunks.empty() ? 0 : inspection.checkpoint.stored_bytes(entry.chunks[0]);
  }
  if (!inspection.values.empty() && inspection.values[position]) {
    item["repr"] = *inspection.values[position];
  }
  if (!inspection.summaries.empty()) {
    const TensorSummary& summary = inspection.summaries[position];
    if (summary.sha256) item["sha256"] = *summary.sha256;
    if (summary.statistics) item["stats"] = statistics_json(*summary.statistics);
  }
  if (inspection.chunks || inspection.map) item["chunk_list"] = chunks_json(inspection, entry);
  return item;
}

}  // namespace

void print_inspection_json(Console& console, const Inspection& inspection,
                           std::span<const Finding> errors) {
  const Checkpoint& checkpoint = inspection.checkpoint;
  Json document = {{"format", checkpoint.format},
                   {"path", checkpoint.path},
                   {"writer", checkpoint.likely_writer},
                   {"world_size", checkpoint.world_size ? Json(*checkpoint.world_size) : Json()},
                   {"tensors", Json::array()},
                   {"objects", Json::array()},
                   {"errors", findings_json(errors)}};
  if (inspection.files) {
    document["files"] = Json::array();
    for (const FileUse& file : inspection.file_uses()) {
      document["files"].push_back({{"name", file.name},
                                   {"bytes", file.bytes ? Json(*file.bytes) : Json()},
                                   {"chunks", file.chunks}});
    }
  }
  for (const size_t position : inspection.natural_order()) {
    document[checkpoint.entries[position].is_tensor ? "tensors" : "objects"].push_back(
        entry_json(inspection, position));
  }
  print_json(console, std::move(document));
}

}  // namespace shardkit::cli
