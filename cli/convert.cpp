#include "cli/write_command.hpp"

namespace shardkit::cli {
namespace {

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
            .description =
                describe_targets() +
                "Given a step, it converts the part that holds the weights, and names what stays "
                "behind. With --to dcp, all parts come along. Reads and checks every byte.",
            .examples = {{"A model that loads, from a step with its own config",
                          "shardkit convert checkpoint-2 own --to hf"},
                         {"The same with the help of its base, into which LoRA is merged",
                          "shardkit convert fine-tune export --to hf --model base"},
                         {"Just the weights, from a step that has no config",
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
    add_format_flags(flags, /*fallback=*/"");
    add_shared_flags(flags, session);
  }

  int run(Session& session) override { return write_source(session, convert); }
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace shardkit::cli
