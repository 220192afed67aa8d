/// Formats that keep the layout of the job that saved: their plans, and their second look at the
/// source's files.
#include <doctest/doctest.h>

#include <filesystem>

#include "lib/base/text.hpp"
#include "lib/write/write_plan.hpp"
#include "shardkit/reshard.hpp"
#include "tests/support/helpers.hpp"

namespace shardkit::testing {
namespace {

/// Reshards the source, and returns the entries of the output.
StateDict reshard_and_reopen(const Checkpoint& source, const std::string& target,
                             const LayoutOptions& layout) {
  reshard(source, target, {.layout = layout});
  return read_weights(target);
}

SavePlan plan_boxes_of(const Checkpoint& checkpoint, const LayoutOptions& layout) {
  const Runtime runtime;
  const WriteOptions options{.layout = layout};
  const Recipe recipe = reshard_recipe(checkpoint, options);
  WritePlan plan = plan_layouts(recipe, runtime);
  REQUIRE(plan.parts.size() == 1);
  PartPlan& part = plan.parts[0];
  plan_bytes(plan, part);
  // The write has given its warnings, and planning the boxes must not repeat them.
  part.warnings = {};
  SavePlan boxes = part.rewrite.format->plan_boxes(part.job.value());
  CHECK(part.warnings.listed().empty());
  return boxes;
}

std::string describe_chunks(const Entry& entry) {
  std::string text = entry.key + ": " + describe_entry(entry);
  for (size_t i = 0; i < entry.chunks().size(); ++i) {
    text += fmt::format(", {} on rank {}", to_string(entry.boxes()[i]), entry.chunks()[i].rank);
  }
  return text;
}

void check_plan_against_output(const std::string& name, const LayoutOptions& layout) {
  CAPTURE(name);
  const TempFolder work;
  const auto source = open_checkpoint(fixture(name));
  const SavePlan plan = plan_boxes_of(*source, layout);
  const StateDict output = reshard_and_reopen(*source, work / "out", layout);
  const StateDict stored = read_weights(fixture(name));
  CHECK(plan.world_size == output.world_size());
  REQUIRE(plan.entries.size() == stored.entries().size());
  CHECK(plan.entries.size() == output.entries().size());
  for (size_t i = 0; i < plan.entries.size(); ++i) {
    CHECK(describe_chunks(plan.entries[i]) ==
          describe_chunks(output.entry(stored.entries()[i].key)));
  }
}

std::string spell_saved_mesh(const StateDict& state_dict) {
  std::vector<std::string> axes;
  for (const MeshAxis& axis : state_dict.origin().mesh) {
    axes.push_back(fmt::format("{}={}", axis.name, axis.size));
  }
  return join(axes, ",");
}

TEST_CASE("planned boxes: ZeRO") {
  for (const char* name :
       {"zero/stage1-bf16-optimizer", "zero/stage1-frozen-tied", "zero/stage2-aligned-round-robin",
        "zero/stage2-sgd", "zero/stage3-mixed-dtypes", "zero/stage3-sub-groups",
        "ecosystem/deepspeed-zero2-w3", "ecosystem/deepspeed-zero3-w3"}) {
    for (const int ranks : {1, 2, 7}) check_plan_against_output(name, {.world_size = ranks});
  }
}

TEST_CASE("planned boxes: rank files") {
  check_plan_against_output("ranks/verl-fsdp2-flat", {.world_size = 3});
  check_plan_against_output("ranks/verl-fsdp2-flat", {.world_size = 17});
  check_plan_against_output("ranks/verl-fsdp2-flat", {.mesh = {{"ddp", 2}, {"fsdp", 3}}});
  check_plan_against_output("ranks/verl-fsdp1-hybrid", {.mesh = {{"ddp", 3}, {"fsdp", 2}}});
  check_plan_against_output("ranks/verl-fsdp1-hybrid", {.world_size = 2});
  check_plan_against_output("ranks/own-names-tp", {.mesh = {{"dp", 2}, {"tp", 3}}});
  check_plan_against_output("ranks/torch-checkpointing-tp", {.mesh = {{"dp", 3}, {"tp", 1}}});
  check_plan_against_output("ecosystem/verl-fsdp1-shardedtensor-w4", {.world_size = 4});
}

TEST_CASE("planned boxes: a plan is refused where the write would be") {
  const auto refusal = [](const std::string& name, int ranks) {
    return error_of([&] { plan_boxes_of(*open_checkpoint(fixture(name)), {.world_size = ranks}); });
  };
  CHECK(mentions(refusal("ranks/own-names-tp", 2), "how the mesh dp=2,tp=2 is to change"));
  CHECK(mentions(refusal("ranks/verl-fsdp1-hybrid", 3), "padding"));
  CHECK(mentions(refusal("zero/stage2-muon", 2), "Muon"));
}

TEST_CASE("a source file that vanishes or changes after it was opened is named") {
  namespace fs = std::filesystem;
  const std::vector<std::tuple<std::string, std::string, LayoutOptions>> cases = {
      {"ranks/torch-checkpointing-tp", "metadata.pkl", {.mesh = {{"dp", 1}, {"tp", 2}}}},
      {"ranks/torch-checkpointing-tp", "model_0.pt", {.mesh = {{"dp", 1}, {"tp", 2}}}},
      {"ranks/verl-fsdp2-flat", "optim_world_size_4_rank_0.pt", {.world_size = 2}},
      {"ecosystem/deepspeed-zero2-w3", "mp_rank_00_model_states.pt", {.world_size = 2}},
      {"ecosystem/deepspeed-zero3-w3",
       "zero_pp_rank_1_mp_rank_00_model_states.pt",
       {.world_size = 2}}};
  const std::vector<std::function<void(const fs::path&)>> harms = {
      [](const fs::path& file) { fs::remove(file); },
      [](const fs::path& file) { fs::resize_file(file, fs::file_size(file) / 2); },
      [](const fs::path& file) {
        fs::copy_file(fixture("ranks/own-names-tp") + "/state_rank1.pt", file,
                      fs::copy_options::overwrite_existing);
      }};
  for (const auto& [name, file, layout] : cases) {
    for (const auto& harm : harms) {
      const TempFolder work;
      fs::copy(fixture(name), work / "in", fs::copy_options::recursive);
      const auto source = open_checkpoint(work / "in");
      harm(source->weights().location.folder.path_of(file));
      const bool is_there = fs::exists(source->weights().location.folder.path_of(file));
      const LayoutOptions& wanted = layout;
      const std::string error =
          error_of([&] { reshard_and_reopen(*source, work / "out", wanted); });
      CAPTURE(error);
      const auto says = [&, &named = file](const char* what) {
        return mentions(error, named + what);
      };
      CHECK((is_there ? says(" changed while it was read") || says(" shrank while it was read")
                      : says(" has vanished")));
      CHECK(!fs::exists(work / "out"));
    }
  }
}

TEST_CASE("the saved mesh of rank files gives that mesh to another checkpoint") {
  const TempFolder work;
  CHECK(spell_saved_mesh(read_weights(fixture("ranks/own-names-tp"))) == "dp=2,tp=2");
  CHECK(spell_saved_mesh(read_weights(fixture("ranks/verl-fsdp2-flat"))).empty());
  const StateDict hybrid = read_weights(fixture("ranks/verl-fsdp1-hybrid"));
  const StateDict like = reshard_and_reopen(*open_checkpoint(fixture("ranks/verl-fsdp2-flat")),
                                            work / "out", {.mesh = hybrid.origin().mesh});
  CHECK(spell_saved_mesh(like) == "ddp=2,fsdp=2");
}

}  // namespace
}  // namespace shardkit::testing
