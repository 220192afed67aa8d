#include "cli/write_command.hpp"

namespace shardkit::cli {
namespace {

class ConvertCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "convert",
            .summary = "Write a checkpoint in another format",
            .description =
                "dcp keeps the source's layout unless one is given. safetensors is one file, and "
                "hf a Hugging Face folder with the source's config and tokenizer files; both hold "
                "only tensors. torch is one torch.save file with the nesting restored. Reads and "
                "checks every byte.",
            .examples = {{"The weights, for Hugging Face",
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
    flags.option(
        {.names = "--to",
         .value = "dcp|safetensors|hf|torch",
         .help = "The format to write",
         .required = true},
        [&](const std::string& name) {
          for (const TargetFormat format : {TargetFormat::dcp, TargetFormat::safetensors,
                                            TargetFormat::hugging_face, TargetFormat::torch}) {
            if (name == to_string(format)) format_ = format;
          }
        });
    flags.option({"--max-shard-size", "SIZE",
                  "With --to hf: the most tensor data in a file of several tensors", "5GB"},
                 [&](const std::string& text) { max_shard_bytes_ = to_size(text); });
    add_shared_flags(flags, session);
  }

  int run(Session& session) override {
    if (max_shard_bytes_ && format_ != TargetFormat::hugging_face) {
      throw_cannot_run("--max-shard-size needs --to hf");
    }
    options_.max_shard_bytes = max_shard_bytes_.value_or(options_.max_shard_bytes);
    return write(session, format_);
  }

 private:
  TargetFormat format_ = TargetFormat::dcp;
  std::optional<int64_t> max_shard_bytes_;
};

}  // namespace

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace shardkit::cli
