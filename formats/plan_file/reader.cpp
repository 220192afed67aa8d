#include "formats/plan_file/reader.hpp"

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit::plan_file {
namespace {

int read_owner(const Json& holder, int world_size) {
  const int64_t rank = json_count(json_member(holder, "rank"), "\"rank\"");
  if (rank >= world_size) throw_damage("rank {} is not in a world of {}", rank, world_size);
  return static_cast<int>(rank);
}

Entry read_planned_entry(const Json& value, int world_size, StateDictBuilder& builder) {
  EntryInfo info{.key = json_string(json_member(value, "key"), "\"key\""),
                 .is_tensor = value.contains("chunks")};
  require_key_length(info.key.size());
  if (!info.is_tensor) {
    Entry entry(std::move(info));
    entry.add_chunk({}, {.rank = read_owner(value, world_size)});
    return entry;
  }
  const std::string& dtype = json_string(json_member(value, "dtype"), "\"dtype\"");
  if (!find_dtype(dtype)) throw_damage("{} is no dtype", quote(shorten(dtype, 40)));
  info.dtype = *find_dtype(dtype);
  info.shape = json_counts(json_member(value, "shape"), "\"shape\"");
  Entry entry(std::move(info));
  for (const Json& chunk : json_array(value["chunks"], "\"chunks\"")) {
    const Box box{json_counts(json_member(chunk, "offsets"), "\"offsets\""),
                  json_counts(json_member(chunk, "sizes"), "\"sizes\"")};
    if (has_ndim(box, entry.shape.size())) {
      entry.add_chunk(box, {.rank = read_owner(chunk, world_size)});
    } else if (!entry.unusable()) {
      entry.mark_unusable();
      builder.report(wrong_ndim_finding(entry, box.offsets, box.sizes));
    }
  }
  return entry;
}

/// Reads the layout file or the mesh that the plan was made with. A format that makes its own boxes
/// needs them to make the same boxes again.
void read_layout_and_mesh(const Json& plan, Origin& origin) {
  if (plan.contains("layout")) origin.layout_text = json_string(plan["layout"], "\"layout\"");
  if (!plan.contains("mesh")) return;
  for (const auto& [name, size] : json_object(plan["mesh"], "\"mesh\"")) {
    const int64_t ranks = json_count(size, "the size of an axis");
    if (ranks > limits::kRanks) throw_damage("an axis has more than {} ranks", limits::kRanks);
    origin.mesh.push_back({name, static_cast<int>(ranks)});
  }
}

}  // namespace

void read_plan(std::string_view text, size_t part, StateDictBuilder& builder) {
  const Json root = parse_json(text);
  if (!root.contains("format") || root["format"] != kFormatTag) {
    if (root.contains("tensors") && root.contains("objects")) {
      throw_cannot_run("it is the output of `shardkit inspect`, which only `shardkit diff` reads");
    }
    throw_cannot_run("it is JSON, but no plan file{}",
                     root.contains("mesh") ? "; pass a layout with --layout" : "");
  }
  if (const int64_t version = json_count(json_member(root, "version"), "\"version\"");
      version != kVersion) {
    throw_cannot_run("it is a plan of version {}, and this shardkit reads version {}", version,
                     kVersion);
  }
  // The first part is the document itself, so that a plan of one part needs no list.
  std::vector<const Json*> parts{&root};
  if (root.contains("parts")) {
    for (const Json& further : json_array(root["parts"], "\"parts\"")) parts.push_back(&further);
  }
  for (const Json* one : parts) {
    if (parts.size() == 1 && !one->contains("part")) break;
    builder.origin().part_names.push_back(json_string(json_member(*one, "part"), "\"part\""));
  }
  if (part >= parts.size()) throw_damage("it has lost a part while it was read");
  const Json& plan = *parts[part];
  read_layout_and_mesh(plan, builder.origin());
  const int64_t world_size = json_count(json_member(plan, "world_size"), "\"world_size\"");
  if (world_size < 1 || world_size > limits::kRanks) {
    throw_damage("\"world_size\" must be from 1 to {}", limits::kRanks);
  }
  builder.origin().world_size = static_cast<int>(world_size);
  for (const Json& value : json_array(json_member(plan, "entries"), "\"entries\"")) {
    try {
      Entry entry = read_planned_entry(value, static_cast<int>(world_size), builder);
      if (builder.so_far().find(entry.key) != nullptr) {
        throw_damage("{} is listed twice", quote(entry.key));
      }
      builder.add_entry(std::move(entry));
    } catch (const Fault& fault) {
      throw Fault(fault.code(), fmt::format("entry {}: {}", builder.entries_of_origin().size() + 1,
                                            fault.what()));
    }
  }
}

}  // namespace shardkit::plan_file
