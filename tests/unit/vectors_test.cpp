/// The planner against vectors that PyTorch's own code computed. docs/layouts.md lists where we
/// differ on purpose. SHARDKIT_PLANNER_VECTORS may name a folder with more of them.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <set>

#include "formats/plan_file/reader.hpp"
#include "lib/base/json.hpp"
#include "lib/geometry/coverage.hpp"
#include "lib/geometry/strided.hpp"
#include "lib/io/file.hpp"
#include "lib/layout/flat_params.hpp"
#include "lib/layout/load_plan.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/numeric/dtype.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::testing {
namespace {

void for_each_vector(const std::string& name,
                     const std::function<void(const Json& in, const Json& out)>& check) {
  const char* folder = std::getenv("SHARDKIT_PLANNER_VECTORS");
  const std::string text = read_text_file(fmt::format(
      "{}/{}.jsonl", folder != nullptr ? folder : SHARDKIT_TESTS_DIR "/fixtures/plans", name));
  int line = 0;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = text.find('\n', begin);
    ++line;
    INFO(name, ".jsonl:", line);
    const Json vector = parse_json(text.substr(begin, end - begin));
    check(vector["in"], vector["out"]);
  }
  CHECK(line > 30);
}

/// Objects compare equal whatever the order of their members.
void check_same(const Json& found, const Json& wanted) {
  CHECK_EQ(nlohmann::json::parse(found.dump()).dump(), nlohmann::json::parse(wanted.dump()).dump());
}

Box to_box(const Json& box) { return {box["offsets"].get<Shape>(), box["sizes"].get<Shape>()}; }

Json from_box(BoxView box) {
  return {{"offsets", box.copy().offsets}, {"sizes", box.copy().sizes}};
}

BoxList to_boxes(size_t ndim, const Json& boxes) {
  BoxList list(ndim);
  for (const Json& box : boxes) list.push_back(to_box(box));
  return list;
}

EntryInfo to_info(const Json& item) {
  if (!item.contains("shape")) return {.key = item["key"], .is_tensor = false};
  return {.key = item["key"],
          .dtype = find_dtype(item["dtype"].get<std::string>()).value(),
          .shape = item["shape"]};
}

TEST_CASE("torch.chunk's pieces") {
  for_each_vector("chunk", [](const Json& in, const Json& out) {
    for (size_t i = 0; i < in["ranks"].size(); ++i) {
      const Interval piece =
          torch_chunk(in["dim_size"], std::ssize(in["ranks"]), static_cast<int64_t>(i));
      CHECK(piece.size == out["sizes"][i].get<int64_t>());
      check_same({piece.begin, piece.size}, out["params"][in["ranks"][i].get<size_t>()]);
    }
  });
}

TEST_CASE("overlaps, gaps and bounds") {
  for_each_vector("overlap", [](const Json& in, const Json& out) {
    const Shape shape = in["shape"];
    if (out["truth"] == Json{"rank-mismatch"}) {
      Json chunks = in["chunks"];
      for (Json& chunk : chunks) chunk["rank"] = 0;
      const Json entry = {{"key", "t"}, {"dtype", "int8"}, {"shape", shape}, {"chunks", chunks}};
      StateDictBuilder plan(origin_in_memory());
      plan_file::read_plan(
          Json{{"format", "shardkit-plan"}, {"version", 1}, {"world_size", 1}, {"entries", {entry}}}
              .dump(),
          /*part=*/0, plan);
      REQUIRE(plan.so_far().findings().size() == 1);
      CHECK(plan.so_far().findings()[0].finding.code == "rank-mismatch");
      return;
    }
    const Coverage coverage = find_coverage(shape, to_boxes(shape.size(), in["chunks"]));
    Json found = Json::array();
    if (!coverage.gaps.empty()) found.push_back("gap");
    if (!coverage.out_of_bounds.empty()) found.push_back("out-of-bounds");
    if (!coverage.overlaps.empty()) found.push_back("overlap");
    check_same(found, out["truth"]);
  });
}

std::vector<Placement> to_placements(const Json& list) {
  std::vector<Placement> placements;
  for (const Json& item : list) {
    placements.push_back(
        item.is_null() ? Placement()
                       : Placement{item["dim"].get<int64_t>(), item.value("split_factor", 1)});
  }
  return placements;
}

bool is_refused(const Json& in) {
  const Shape shape = in["shape"];
  std::vector<Placement> placements = to_placements(in.value("placements", in.value("tp", Json())));
  const size_t fsdp_axis = in["mesh"].size() - std::min(in["mesh"].size(), placements.size() + 1);
  if (in["api"] == "fully_shard") {
    placements.insert(placements.begin(), Placement{in["dim"].get<int64_t>()});
    placements.insert(placements.begin(), fsdp_axis, Placement());
  }
  if (error_of([&] { placements = normalize(placements, shape.size()); }) != "no error") {
    return true;
  }
  return in["api"] == "fully_shard" &&
         fully_shard_refuses(shape, in["mesh"].get<Shape>(), placements, fsdp_axis);
}

TEST_CASE("placements on a mesh") {
  for_each_vector("placement", [](const Json& in, const Json& out) {
    CHECK(is_refused(in) == out.contains("error"));
    if (out.contains("error")) return;
    const Shape shape = in["shape"];
    const Mesh mesh{.sizes = in["mesh"]};
    const std::vector<Placement> placements =
        normalize(to_placements(out["placements"]), shape.size());
    std::set<std::pair<Shape, Shape>> distinct;
    for (int rank = 0; rank < mesh.world_size(); ++rank) {
      const std::vector<Box> boxes =
          boxes_at(shape, mesh.sizes, placements, mesh.coordinate_of(rank));
      const Box saved = to_box(out["ranks"][rank]);
      int64_t count = 0;
      for (const Box& box : boxes) {
        count += volume(box.sizes);
        distinct.emplace(box.offsets, box.sizes);
      }
      // Where PyTorch's box is wrong, it still has the first element and the count right.
      CHECK(count == volume(saved.sizes));
      if (count > 0) CHECK(boxes[0].offsets == saved.offsets);
      if (out["exact"]) CHECK(to_string(boxes[0]) == to_string(saved));
    }
    BoxList all(shape.size());
    for (const auto& [offsets, sizes] : distinct) all.push_back(Box{offsets, sizes});
    CHECK(find_coverage(shape, all).tiles());
  });
}

/// Owns what WriteItems point to.
class ItemPool {
 public:
  RankPlan plan(const Json& items) {
    RankPlan made;
    for (const Json& item : items) {
      const bool is_bytes = item["type"] == "BYTE_IO";
      made.push_back({.entry = &infos_.emplace_back(to_info(item)),
                      .box = boxes_.emplace_back(is_bytes ? Box() : to_box(item)),
                      .type = is_bytes                  ? ItemType::bytes
                              : item["type"] == "SHARD" ? ItemType::shard
                                                        : ItemType::tensor,
                      .hint = item.value("index", -1)});
    }
    return made;
  }

  std::vector<RankPlan> plans(const Json& ranks) {
    std::vector<RankPlan> made;
    for (const Json& items : ranks) made.push_back(plan(items));
    return made;
  }

  std::optional<RankPlan> usable(const Json& sent) {
    return sent["usable"] ? std::optional(plan(sent["items"])) : std::nullopt;
  }

 private:
  std::deque<EntryInfo> infos_;
  std::deque<Box> boxes_;
};

/// De-duplicates `plans` and makes the global plan, in the form of the vectors.
Json plan_globally(std::vector<RankPlan>& plans, bool lowest_rank) {
  deduplicate(plans, lowest_rank ? Balance::lowest_rank : Balance::as_pytorch);
  Json result = {{"plans", Json::array()}, {"metadata", Json::array()}, {"valid", true}};
  for (const Entry& entry : make_global_plan(plans).entries) {
    Json listed = {{"key", entry.key}};
    if (entry.is_tensor) {
      listed.update({{"dtype", dtype_name(entry.dtype)}, {"shape", entry.shape}});
    }
    for (size_t i = 0; entry.is_tensor && i < entry.boxes().size(); ++i) {
      listed["chunks"].push_back(from_box(entry.boxes()[i]));
    }
    if (!find_coverage(entry.shape, entry.boxes()).tiles()) result["valid"] = false;
    result["metadata"].push_back(listed);
  }
  for (const RankPlan& plan : plans) {
    Json& items = result["plans"].emplace_back(Json::array());
    for (const WriteItem& item : plan) {
      items.push_back(item.entry->is_tensor
                          ? Json::array({item.entry->key, item.box.copy().offsets, item.hint})
                          : Json::array({item.entry->key, nullptr, nullptr}));
    }
  }
  return result;
}

/// Whether two items of one key are related so.
bool any_two(const std::vector<RankPlan>& plans,
             const std::function<bool(const WriteItem&, const WriteItem&)>& related) {
  RankPlan all;
  for (const RankPlan& plan : plans) all.insert(all.end(), plan.begin(), plan.end());
  return std::any_of(all.begin(), all.end(), [&](const WriteItem& a) {
    return std::any_of(all.begin(), all.end(), [&](const WriteItem& b) {
      return a.entry->key == b.entry->key && related(a, b);
    });
  });
}

TEST_CASE("save plans") {
  for_each_vector("save_plan", [](const Json& in, const Json& out) {
    ItemPool pool;
    std::vector<RankPlan> plans = pool.plans(in["plans"]);
    const bool ranks_disagree =
        any_two(plans, [](const WriteItem& a, const WriteItem& b) { return *a.entry != *b.entry; });
    const bool may_displace = any_two(plans, [](const WriteItem& a, const WriteItem& b) {
      return a.box.empty() && !b.box.empty() && same_dims(a.box.offsets(), b.box.offsets());
    });
    Json found;
    const bool refused =
        error_of([&] { found = plan_globally(plans, in["lowest_rank"]); }) != "no error";
    CHECK(refused == (out.contains("error") || ranks_disagree));
    if (refused) return;
    if (may_displace) {
      CHECK(found["valid"] == true);
    } else {
      check_same(found, out.value("ascending_ties", out));
    }
  });
}

Json from_reads(const std::vector<ReadItem>& reads, const BoxList& stored, const BoxList& wanted) {
  Json list = Json::array();
  for (const ReadItem& read : reads) {
    const auto within = [&](BoxView box) {
      Shape offsets = read.region.offsets;
      for (size_t dim = 0; dim < offsets.size(); ++dim) offsets[dim] -= box.begin(dim);
      return offsets;
    };
    list.push_back({{"saved", read.stored},
                    {"local", read.wanted},
                    {"storage_offsets", within(stored[read.stored])},
                    {"dest_offsets", within(wanted[read.wanted])},
                    {"lengths", read.region.sizes}});
  }
  return list;
}

std::vector<Entry> to_entries(const Json& list) {
  std::vector<Entry> entries;
  for (const Json& item : list) {
    Entry& entry = entries.emplace_back(to_info(item));
    const BoxList boxes = item.contains("chunks") ? to_boxes(entry.shape.size(), item["chunks"])
                                                  : whole_box_list(entry.shape);
    for (size_t i = 0; i < boxes.size(); ++i) entry.add_chunk(boxes[i], {});
  }
  return entries;
}

void check_load_planner(const Json& in, const Json& out) {
  const StateDict stored = state_dict_of(to_entries(in["checkpoint"]));
  const LoadPlan plan =
      make_load_plan(stored, to_entries(in["state_dict"]), in["allow_partial_load"]);
  // PyTorch plans to load a tensor as an object and the reverse, and fails only when it reads.
  const Json& first = in["state_dict"].empty() ? in["checkpoint"][0] : in["state_dict"][0];
  const bool kinds_differ =
      first == Json{{"key", "w"}} || (first["key"] == "step" && first.contains("shape"));
  CHECK(plan.findings.has_errors() == (out.contains("error") || kinds_differ));
  if (plan.findings.has_errors()) return;
  Json found = Json::array();
  for (const EntryReads& of_entry : plan.entries) {
    for (Json read : from_reads(of_entry.reads, of_entry.stored->boxes(),
                                whole_box_list(of_entry.stored->shape))) {
      read.update({{"key", of_entry.stored->key}, {"type", "TENSOR"}});
      if (!of_entry.stored->is_tensor) {
        read.update({{"type", "BYTE_IO"},
                     {"saved", nullptr},
                     {"local", nullptr},
                     {"storage_offsets", Shape{0}},
                     {"dest_offsets", Shape{0}},
                     {"lengths", Shape{0}}});
      }
      found.push_back(read);
    }
  }
  check_same(found, out["reads"]);
}

TEST_CASE("load plans") {
  for_each_vector("load_plan", [](const Json& in, const Json& out) {
    if (in["api"] == "planner") return check_load_planner(in, out);
    const BoxList stored = to_boxes(in["shape"].size(), in["saved"]);
    for (size_t rank = 0; rank < in["ranks"].size(); ++rank) {
      const BoxList wanted = to_boxes(stored.ndim(), in["ranks"][rank]);
      check_same(from_reads(plan_reads(stored, wanted), stored, wanted), out["ranks"][rank]);
    }
  });
}

Json without_dtypes(Json value) {
  if (value.is_object()) value.erase("dtype");
  for (size_t i = 0; value.is_array() && i < value.size(); ++i) value[i] = without_dtypes(value[i]);
  return value;
}

void check_save_sequence(const Json& in, const Json& out) {
  ItemPool pool;
  std::vector<RankPlan> local;
  std::vector<RankPlan> global;
  for (size_t step = 0; step < in["steps"].size(); ++step) {
    const PlanDelta sent = make_delta(local, pool.plans(in["steps"][step]));
    local = merge_delta(local, sent);
    std::vector<RankPlan> planned = local;
    Json found = plan_globally(planned, in["lowest_rank"]);
    found.erase("valid");
    for (const auto& plan : sent) found["sent"].push_back(plan.has_value());
    for (const auto& plan : make_delta(global, planned)) {
      found["returned"].push_back(plan.has_value());
    }
    global = planned;
    const bool only_dtype_changed =
        step > 0 && in["steps"][step] != in["steps"][step - 1] &&
        without_dtypes(in["steps"][step]) == without_dtypes(in["steps"][step - 1]);
    if (only_dtype_changed) {
      CHECK(mentions(found["metadata"].dump(), "\"float16\""));
    } else {
      check_same(found, out["steps"][step]);
    }
  }
}

TEST_CASE("plan caching") {
  for_each_vector("plan_cache", [](const Json& in, const Json& out) {
    ItemPool pool;
    if (in["op"] == "sequence") return check_save_sequence(in, out);
    if (in["op"] == "compare") {
      const std::optional<RankPlan> a = pool.usable(in["a"]);
      const std::optional<RankPlan> b = pool.usable(in["b"]);
      const bool only_dtype_differs =
          in["a"]["items"] != in["b"]["items"] &&
          without_dtypes(in["a"]["items"]) == without_dtypes(in["b"]["items"]);
      CHECK((a && b ? same_plan(*a, *b) : !a && !b) ==
            (out["equal"].get<bool>() && !only_dtype_differs));
      return;
    }
    std::vector<RankPlan> cached;
    PlanDelta delta;
    for (const Json& plan : in["cached"]) cached.push_back(pool.plan(plan["items"]));
    for (const Json& plan : in["delta"]) delta.push_back(pool.usable(plan));
    if (delta.size() > cached.size()) {
      CHECK(mentions(error_of([&] { static_cast<void>(merge_delta(cached, delta)); }),
                     "no cached plan"));
      return;
    }
    const std::vector<RankPlan> merged = merge_delta(cached, delta);
    REQUIRE(merged.size() == out["taken"].size());
    for (size_t rank = 0; rank < merged.size(); ++rank) {
      CHECK(same_plan(merged[rank],
                      out["taken"][rank] == "cached" ? cached[rank] : delta[rank].value()));
    }
  });
}

Json from_flat_shard(const FlatUnit& unit, const FlatShard& shard) {
  Json found = {{"padding", shard.padding}};
  for (const char* list :
       {"names", "shapes", "strides", "contiguities", "numels", "offsets", "offsets_in_shard"}) {
    found[list] = Json::array();
  }
  for (const FlatShard::Part& part : shard.parts) {
    const FlatParam& param = unit.params[part.param];
    found["names"].push_back(param.name);
    found["shapes"].push_back(param.shape);
    found["strides"].push_back(param.strides());
    found["contiguities"].push_back(param.strides().back() == 1 &&
                                    is_row_major(param.shape, param.strides()));
    found["numels"].push_back(volume(param.shape));
    found["offsets"].push_back({part.elements.begin, part.elements.begin + part.elements.size - 1});
    found["offsets_in_shard"].push_back(part.offset_in_shard);
  }
  return found;
}

TEST_CASE("flat parameters") {
  for_each_vector("flat_param", [](const Json& in, const Json& out) {
    Json params = Json::array();
    for (const Json& param : in["params"]) {
      if (!param.contains("shares")) params.push_back(param);
    }
    const Json file = {{"dtype", in["dtype"]},
                       {"mp_dtype", in["mp_dtype"]},
                       {"use_orig_params", in["use_orig_params"]},
                       {"flat_params", {{"u", {{"params", params}}}}}};
    FlatUnit unit;
    const bool refused =
        error_of([&] { unit = parse_flat_params("f", file.dump())[0]; }) != "no error";
    REQUIRE(refused == out.contains("error"));
    if (refused) return;
    const int world_size = in["world_size"];
    CHECK(unit.elements(world_size) == out["total"].get<int64_t>());
    CHECK(unit.padded(world_size) == out["padded_total"].get<int64_t>());
    int64_t offset = 0;
    for (size_t i = 0, param = 0; i < out["is_padding"].size();
         offset += out["numels_with_padding"][i++].get<int64_t>()) {
      if (!out["is_padding"][i]) CHECK(unit.params.at(param++).offset == offset);
    }
    for (int rank = 0; rank < world_size; ++rank) {
      check_same(from_flat_shard(unit, shard_of(unit, world_size, rank)), out["ranks"][rank]);
    }
  });
}

}  // namespace
}  // namespace shardkit::testing
