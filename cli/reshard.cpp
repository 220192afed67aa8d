#include "cli/write_command.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

std::vector<MeshAxis> parse_mesh_axes(const std::string& text) {
  std::vector<MeshAxis> axes;
  for (const std::string& axis : split(text, ',')) {
    const std::vector<std::string> halves = split(axis, '=');
    if (halves.size() != 2 || halves[0].empty() || halves[0].find(' ') != std::string::npos) {
      throw_wanted("axes with their sizes, such as ddp=2,fsdp=3");
    }
    axes.push_back({halves[0], to_int(halves[1], 1, kMostRanks)});
  }
  return axes;
}

class ReshardCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "reshard",
        .summary = "Write a checkpoint for another number of ranks, or another layout",
        .description =
            "Writes DCP, except that rank files stay rank files, and with --keep-format ZeRO stays "
            "ZeRO. Optimizer state, other values and "
            "side files come along. A step with no main part is written whole: each part that has "
            "ranks is resharded, and the rest is copied. Reads every byte, checks it against its "
            "CRC, and refuses a "
            "damaged source.",
        .examples =
            {{"From any number of ranks to 6", "shardkit reshard run/step-1000 out --world-size 6"},
             {"The whole step, as its framework would have saved it on 6 ranks",
              "shardkit reshard run/step-1000 resized --world-size 6 --keep-format"},
             {"For a mesh, without the optimizer",
              "shardkit reshard run/step-1000 weights --layout hsdp.json --exclude 'optim.*'"},
             {"Rank files, for a job with 2 replicas of 3 shards",
              "shardkit reshard ranks hybrid --mesh ddp=2,fsdp=3"}},
        .exit_ok = "the output is written and synced",
        .exit_negative = "the source is damaged",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    add_paths(flags);
    flags.flag("--keep-format", keep_format_,
               "Write the whole step, with each part in its own format");
    add_shared_flags(flags, session);
    flags.group("Layout");
    flags.option(
        {"--mesh", "NAME=N,...", "For rank files: the new job's mesh, outermost axis first"},
        [&](const std::string& text) { options_.layout.mesh = parse_mesh_axes(text); });
    for (const char* other : {"--world-size", "--layout", "--like", "--plan"}) {
      flags.exclusive({"--mesh", other});
    }
  }

  int run(Session& session) override {
    if (!names_a_layout(options_.layout)) {
      throw_usage_error("reshard needs a layout: --world-size, --mesh, --layout, --like or --plan");
    }
    // Here the file serves to pad the flat parameters anew, not to take them apart.
    options_.repad_file = open_.flat_params;
    open_.flat_params.clear();
    return write_source(session,
                        [&](bool has_main_part) { return keep_format_ || !has_main_part; });
  }

 private:
  bool keep_format_ = false;
};

}  // namespace

std::unique_ptr<Command> make_reshard_command() { return std::make_unique<ReshardCommand>(); }

}  // namespace shardkit::cli
