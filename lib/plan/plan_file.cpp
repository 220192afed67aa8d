#include "lib/plan/plan_file.hpp"

#include <unordered_set>

#include "lib/numeric/dtype.hpp"
#include "lib/support/json.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

constexpr int64_t kPlanVersion = 1;

int read_owner(const Json& holder, int world_size) {
  const int64_t rank = json_count(json_member(holder, "rank"), "\"rank\"");
  if (rank >= world_size) throw_damage("rank {} is not in a world of {}", rank, world_size);
  return static_cast<int>(rank);
}

Entry read_planned_entry(const Json& value, Checkpoint& checkpoint) {
  EntryInfo info{.key = json_string(json_member(value, "key"), "\"key\""),
                 .is_tensor = value.contains("chunks")};
  require_key_length(info.key.size());
  if (!info.is_tensor) {
    Entry entry = make_entry(std::move(info));
    entry.add_chunk({}, {.rank = read_owner(value, *checkpoint.world_size)});
    return entry;
  }
  const std::string& dtype = json_string(json_member(value, "dtype"), "\"dtype\"");
  if (!find_dtype(dtype)) throw_damage("{} is no dtype", quote(shorten(dtype, 40)));
  info.dtype = *find_dtype(dtype);
  info.shape = json_counts(json_member(value, "shape"), "\"shape\"");
  Entry entry = make_entry(std::move(info));
  for (const Json& chunk : json_array(value["chunks"], "\"chunks\"")) {
    const Box box{json_counts(json_member(chunk, "offsets"), "\"offsets\""),
                  json_counts(json_member(chunk, "sizes"), "\"sizes\"")};
    if (has_ndim(box, entry.shape.size())) {
      entry.add_chunk(box, {.rank = read_owner(chunk, *checkpoint.world_size)});
    } else if (!std::exchange(entry.unusable, true)) {
      checkpoint.report(wrong_ndim_finding(entry, box.offsets, box.sizes));
    }
  }
  return entry;
}

}  // namespace

std::string encode_plan_file(const SavePlan& plan) {
  // One chunk a line, so that plans can be read, edited and compared as text.
  std::string out = fmt::format("{}, \"version\": {}, \"world_size\": {}, \"entries\": [",
                                kPlanFileStart, kPlanVersion, plan.world_size);
  for (const Entry& entry : plan.entries) {
    out += fmt::format("{}\n {{\"key\": {}, ", &entry == plan.entries.data() ? "" : ",",
                       dump_json(entry.key));
    if (!entry.is_tensor) {
      out += fmt::format("\"rank\": {}}}", entry.chunks[0].rank);
      continue;
    }
    out += fmt::format(R"("dtype": "{}", "shape": {}, "chunks": [)", dtype_name(entry.dtype),
                       format_shape(entry.shape));
    for (size_t i = 0; i < entry.chunks.size(); ++i) {
      out +=
          fmt::format("{}\n  {{\"rank\": {}, \"offsets\": {}, \"sizes\": {}}}", i == 0 ? "" : ",",
                      entry.chunks[i].rank, format_shape(entry.boxes[i].offsets()),
                      format_shape(entry.boxes[i].sizes()));
    }
    out += "]}";
  }
  return out + "]}\n";
}

void read_plan_file(std::string_view text, Checkpoint& checkpoint) {
  checkpoint.format = "plan";
  checkpoint.likely_writer = "shardkit";
  checkpoint.has_data = false;
  const Json root = parse_json(text);
  if (!root.contains("format") || root["format"] != "shardkit-plan") {
    throw_cannot_run("it is JSON, but no plan file{}",
                     root.contains("mesh") ? "; pass a layout with --layout" : "");
  }
  if (const int64_t version = json_count(json_member(root, "version"), "\"version\"");
      version != kPlanVersion) {
    throw_cannot_run("it is a plan of version {}, and this shardkit reads version {}", version,
                     kPlanVersion);
  }
  const int64_t world_size = json_count(json_member(root, "world_size"), "\"world_size\"");
  if (world_size < 1 || world_size > limits::kRanks) {
    throw_damage("\"world_size\" must be from 1 to {}", limits::kRanks);
  }
  checkpoint.world_size = static_cast<int>(world_size);
  std::unordered_set<std::string> keys;
  for (const Json& value : json_array(json_member(root, "entries"), "\"entries\"")) {
    try {
      Entry entry = read_planned_entry(value, checkpoint);
      if (!keys.insert(entry.key).second) throw_damage("{} is listed twice", quote(entry.key));
      checkpoint.add_entry(std::move(entry));
    } catch (const Fault& fault) {
      throw Fault(fault.code(),
                  fmt::format("entry {}: {}", checkpoint.entries.size() + 1, fault.what()));
    }
  }
}

}  // namespace shardkit
