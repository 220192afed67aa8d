#include "lib/base/json.hpp"
#include "cli/inspect/output.hpp"
#include "cli/json_output.hpp"

namespace shardkit::cli {
namespace {

Json chunks_json(const EntryDetails& entry) {
  Json list = Json::array();
  for (const ChunkInfo& chunk : entry.chunks) {
    Json item = box_json(chunk.box);
    item["rank"] = chunk.rank;
    if (chunk.is_replica) item["replica"] = true;
    if (chunk.file) item["file"] = *chunk.file;
    if (chunk.record_offset) {
      item["bytes"] = {{"offset", *chunk.record_offset}, {"length", chunk.record_bytes}};
    }
    list.push_back(std::move(item));
  }
  return list;
}

Json statistics_json(const Statistics& found) {
  const auto number = [](std::optional<double> value) {
    return value ? number_json(*value) : Json();
  };
  return {{"min", number(found.min)},   {"max", number(found.max)},
          {"mean", number(found.mean)}, {"std", number(found.standard_deviation)},
          {"nan", found.nans},          {"inf", found.infinities},
          {"zeros", found.zeros},       {"l2", number_json(found.l2)}};
}

void add_digests(Json& item, const EntryDetails& entry) {
  if (entry.sha256) item["sha256"] = *entry.sha256;
  if (!entry.further_sha256.empty()) item["further_sha256"] = entry.further_sha256;
  if (!entry.items) return;
  Json items = Json::array();
  for (const EntryDetails& inner : *entry.items) {
    items.push_back({{"key", inner.key}});
    if (inner.is_tensor) {
      items.back()["dtype"] = dtype_name(inner.dtype);
      items.back()["shape"] = inner.shape;
    }
    add_digests(items.back(), inner);
  }
  item["items"] = std::move(items);
}

Json entry_json(const EntryDetails& entry, const InspectViews& views) {
  Json item = {{"key", entry.key}, {"role", to_string(entry.role)}};
  if (entry.is_tensor) {
    item["dtype"] = dtype_name(entry.dtype);
    item["shape"] = entry.shape;
    item["chunks"] = entry.chunk_count;
  }
  item["bytes"] = entry.bytes;
  if (entry.subclass) item["subclass"] = *entry.subclass;
  if (entry.preview) item["repr"] = *entry.preview;
  add_digests(item, entry);
  if (entry.statistics) item["stats"] = statistics_json(*entry.statistics);
  if (views.chunks || views.map) item["chunk_list"] = chunks_json(entry);
  return item;
}

Json parts_json(const CheckpointInfo& step) {
  Json parts = Json::array();
  for (const PartInfo& part : step.parts) {
    parts.push_back({{"name", part.name},
                     {"format", part.format},
                     {"path", part.path},
                     {"bytes", part.bytes},
                     {"main", part.holds_weights},
                     {"piece", part.is_piece}});
  }
  return parts;
}

void add_entries(Json& holder, std::span<const EntryDetails> entries, const InspectViews& views) {
  holder["tensors"] = Json::array();
  holder["objects"] = Json::array();
  for (const EntryDetails* entry : sorted_entries(entries)) {
    holder[entry->is_tensor ? "tensors" : "objects"].push_back(entry_json(*entry, views));
  }
}

/// Adds what makes the document one side of a `diff`, which reads it in open_digests().
void add_digests_of_the_rest(Json& document, const CheckpointInfo& info,
                             const Inspection& inspection, const OpenOptions& open) {
  for (size_t i = 0; i < inspection.parts.size(); ++i) {
    const PartDigests& part = inspection.parts[i];
    Json& item = document["parts"][i];
    item["prefix"] = part.prefix;
    item["world_size"] = part.world_size ? Json(*part.world_size) : Json();
    if (info.parts[i].holds_weights) add_entries(item, inspection.entries, {});
    if (part.entries) add_entries(item, *part.entries, {});
    for (const KeylessValue& value : part.keyless) {
      Json one = {{"key", value.key},
                  {"kind", to_string(value.kind)},
                  {"rank", value.rank},
                  {"file", value.file}};
      if (!value.sha256.empty()) one["sha256"] = value.sha256;
      item["keyless"].push_back(std::move(one));
    }
  }
  Json files = Json::array();
  for (const OtherFile& file : inspection.other_files) {
    files.push_back({{"name", file.name},
                     {"role", to_string(file.role)},
                     {"reason", file.reason},
                     {"bytes", file.bytes},
                     {"sha256", file.sha256}});
    if (!file.part.empty()) files.back()["part"] = file.part;
  }
  document["other_files"] = std::move(files);
  document["selection"] = {{"include", open.include}, {"exclude", open.exclude}};
}

}  // namespace

void print_inspection_json(Console& console, const CheckpointInfo& info,
                           const Inspection& inspection, const InspectViews& views,
                           const OpenOptions& open) {
  Json document = {{"format", info.format},
                   {"path", info.path},
                   {"writer", info.likely_writer.value_or("unknown")},
                   {"family", info.likely_family ? Json(*info.likely_family) : Json()},
                   {"framework", info.framework ? Json(*info.framework) : Json()},
                   {"world_size", info.world_size ? Json(*info.world_size) : Json()},
                   {"tensors", Json::array()},
                   {"objects", Json::array()},
                   {"errors", findings_json(inspection.errors)},
                   {"parts", parts_json(info)}};
  if (views.files) {
    document["files"] = Json::array();
    for (const FileUse& file : inspection.files) {
      document["files"].push_back({{"name", file.name},
                                   {"bytes", file.bytes ? Json(*file.bytes) : Json()},
                                   {"chunks", file.chunks}});
    }
  }
  add_entries(document, inspection.entries, views);
  if (views.digest) add_digests_of_the_rest(document, info, inspection, open);
  print_json(console, std::move(document));
}

}  // namespace shardkit::cli
