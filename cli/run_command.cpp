#include "cli/run_command.hpp"

#include "cli/shared_flags.hpp"
#include "lib/base/keys.hpp"

namespace shardkit::cli {

void RunCommand::add_flags(Flags& flags, Session& session) {
  flags.argument("RUN_DIR", path_, "The folder that holds the steps");
  flags.option({"--steps", "GLOB", "Only the entries whose names match can be steps"},
               options_.steps);
  flags.flag("--deep", deep_, "Read every byte of a step before accepting it");
  flags.flag("--finite", finite_, "As --deep, and accept no NaN or Inf");
  flags.flag("--allow-partial", options_.allow_partial,
             "Accept a step that lacks a part which the earlier ones have");
  flags.option(
      {"--exclude", "GLOB", "Leave out the keys that match, such as a tensor that starts at inf"},
      options_.exclude);
  add_resource_flags(flags, session.resources);
}

RunOptions RunCommand::options() const {
  RunOptions options = options_;
  if (deep_) options.level = ValidationLevel::deep;
  if (finite_) options.level = ValidationLevel::finite;
  return options;
}

void RunCommand::note_others(Console& console, const std::vector<std::string>& others) {
  if (!others.empty()) {
    console.note("not named like the steps, and left aside: " + summarize_keys(others));
  }
}

}  // namespace shardkit::cli
