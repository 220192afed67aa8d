#include "cli/write_command.hpp"

#include "lib/text/format.hpp"
#include "shardkit/formats.hpp"

namespace shardkit::cli {
namespace {

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const FormatInfo& format : list_formats()) {
    if (format.is_target) names.push_back(format.name);
  }
  return names;
}

const std::string& require_target(const std::string& name) {
  for (const FormatInfo& format : list_formats()) {
    const bool names_dialect = format.has_dialects && name.starts_with(format.name + ":");
    if (format.is_target && (name == format.name || names_dialect)) return name;
  }
  throw_wanted("one of {}", join(target_names(), ", "));
}

std::string describe_targets() {
  std::string sentences;
  for (const FormatInfo& format : list_formats()) {
    if (format.is_target) sentences += format.description + " ";
  }
  return sentences;
}

class ConvertCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "convert",
            .summary = "Write a checkpoint in another format",
            .description = describe_targets() +
                           "Of a step it takes the part with the weights, and names what stays "
                           "behind. Reads and checks every byte.",
            .examples = {{"Just the weights, as a model folder",
                          "shardkit convert run/step-1000 model --to hf --dtype bfloat16 \\\n"
                          "      --include 'model.*' --rename '^model\\.='"},
                         {"Everything, in one file",
                          "shardkit convert run/step-1000 step-1000.pt --to torch"}},
            .exit_ok = "the output is written and synced",
            .exit_negative = "the source is damaged",
            .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    add_paths(flags);
    flags.option({.names = "--to",
                  .value = join(target_names(), "|"),
                  .help = "The format to write; a framework may be followed by :DIALECT",
                  .required = true},
                 [&](const std::string& name) { options_.format = require_target(name); });
    flags.option({"--max-shard-size", "SIZE",
                  "With --to hf: the most tensor data in a file of several tensors", "5GB"},
                 [&](const std::string& text) { options_.max_shard_bytes = to_size(text); });
    add_shared_flags(flags, session);
  }

  int run(Session& session) override { return write(session); }

 private:
  [[nodiscard]] bool takes_whole_step(bool /*has_main_part*/) const override { return false; }
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace shardkit::cli
