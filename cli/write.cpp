/// `reshard` and `convert`, which are one job with different writers.
#include <chrono>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "cli/table.hpp"
#include "formats/planning.hpp"
#include "formats/rewrite.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {
namespace {

class WriteCommand : public Command {
 protected:
  void add_paths(Flags& flags) {
    flags.argument("SRC", source_, "The checkpoint to read; it is never changed");
    flags.argument("DST", target_, "Where to write; it appears whole or not at all");
  }

  void add_shared_flags(Flags& flags, Session& session) {
    add_layout_flags(flags, options_.layout);
    add_key_flags(flags, open_);
    flags.group("Writing");
    flags.option({"--dtype", "float32|bfloat16|float16|float64",
                  "Cast the tensors of these four types, except scalars"},
                 [&](const std::string& name) { options_.dtype = find_dtype(name); });
    flags.option({"--compress", "zstd[:LEVEL]",
                  "Compress DCP records, at level 3 unless told; loading them needs PyTorch 2.7"},
                 [&](const std::string& text) {
                   if (text != "zstd" && !text.starts_with("zstd:"))
                     malformed("zstd or zstd:LEVEL");
                   options_.zstd_level = text == "zstd" ? 3 : to_int(text.substr(5), 1, 22);
                 });
    flags.flag("--dry-run", options_.dry_run, "Show what would be written, and write nothing");
    flags.flag("--force", options_.force,
               "Replace a checkpoint at DST, once the new one is complete");
    add_resource_flags(flags, session.runtime);
  }

  /// `format` is none to let the source decide.
  int write(Session& session, std::optional<TargetFormat> format) {
    const auto started = std::chrono::steady_clock::now();
    const Checkpoint source = session.open(source_, open_);
    options_.format = format.value_or(reshard_format(source));
    options_.warn = [&](const Finding& warning) { session.console.warn(warning); };
    catch_stop_signals();
    const RewriteReport report = rewrite(source, target_, options_, session.runtime);
    const double seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    if (session.console.json) {
      print_document(session.console, report);
    } else if (!session.console.quiet || options_.dry_run) {
      print_text(session.console, report, seconds);
    }
    return kExitOk;
  }

  OpenOptions open_;
  RewriteOptions options_;

 private:
  [[nodiscard]] int64_t bytes_of(const RewriteReport& report) const {
    int64_t planned = 0;
    for (const OutputFile& file : report.files) planned += file.size;
    return options_.dry_run ? planned : report.written_bytes;
  }

  [[nodiscard]] std::string name_in_report(const OutputFile& file) const {
    return file.name.empty() ? name_of(target_) : file.name;
  }

  void print_document(Console& console, const RewriteReport& report) const {
    Json files = Json::array();
    for (const OutputFile& file : report.files)
      files.push_back({{"name", name_in_report(file)}, {"planned_bytes", file.size}});
    print_json(console, {{"path", target_},
                         {"format", to_string(options_.format)},
                         {"dry_run", options_.dry_run},
                         {"world_size", report.world_size ? Json(*report.world_size) : Json()},
                         {"tensors", report.tensors},
                         {"objects", report.objects},
                         {"bytes", bytes_of(report)},
                         {"files", std::move(files)}});
  }

  void print_files(Console& console, const RewriteReport& report) const {
    std::vector<LabelledKey> names;
    for (const OutputFile& file : report.files) {
      names.push_back({name_in_report(file),
                       file.name == ".metadata" ? "written last" : format_bytes(file.size)});
    }
    Table table({"file", "size "});
    for (const FoldedKeys& row : fold_keys(names))
      table.add({row.pattern, names[row.members[0]].label});
    table.print(console);
  }

  void print_text(Console& console, const RewriteReport& report, double seconds) const {
    if (options_.dry_run) print_files(console, report);
    std::string text = fmt::format("{} {}: {}, ", options_.dry_run ? "would write" : "wrote",
                                   printable(target_), to_string(options_.format));
    if (report.world_size) text += count_of(*report.world_size, "rank") + ", ";
    text += count_of(report.tensors, "tensor") + ", ";
    if (report.objects > 0) text += count_of(report.objects, "object") + ", ";
    text += fmt::format("{} in {}", format_bytes(bytes_of(report)),
                        count_of(std::ssize(report.files), "file"));
    if (!options_.dry_run) text += ", " + format_duration(seconds);
    console.line(options_.dry_run && options_.zstd_level ? text + ", before compression" : text);
  }

  std::string source_;
  std::string target_;
};

class ReshardCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {
        .name = "reshard",
        .summary = "Write a checkpoint for another number of ranks, or another layout",
        .description =
            "Writes DCP, except that rank files stay rank files. Optimizer state, other values and "
            "side files "
            "come along. Reads every byte, checks it against its CRC, and refuses a damaged "
            "source.",
        .examples =
            {{"From any number of ranks to 6", "shardkit reshard run/step-1000 out --world-size 6"},
             {"For a mesh, without the optimizer",
              "shardkit reshard run/step-1000 weights --layout hsdp.json --exclude 'optim.*'"}},
        .exit_ok = "the output is written and synced",
        .exit_negative = "the source is damaged",
        .runs_under_mpi = true};
  }

  void add_flags(Flags& flags, Session& session) override {
    add_paths(flags);
    add_shared_flags(flags, session);
  }

  int run(Session& session) override {
    if (!names_a_layout(options_.layout))
      fail("reshard needs a layout: --world-size, --layout, --like or --plan");
    options_.repad_with = std::exchange(open_.flat_params, "");
    return write(session, std::nullopt);
  }
};

class ConvertCommand final : public WriteCommand {
 public:
  [[nodiscard]] Manual manual() const override {
    return {.name = "convert",
            .summary = "Write a checkpoint in another format",
            .description =
                "dcp keeps the source's layout unless one is given. safetensors is one file, and "
                "hf a Hugging Face "
                "folder with the source's config and tokenizer files; both hold only tensors. "
                "torch is one "
                "torch.save file with the nesting restored. Reads and checks every byte.",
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
    if (max_shard_bytes_ && format_ != TargetFormat::hugging_face)
      fail("--max-shard-size needs --to hf");
    options_.max_shard_bytes = max_shard_bytes_.value_or(options_.max_shard_bytes);
    return write(session, format_);
  }

 private:
  TargetFormat format_ = TargetFormat::dcp;
  std::optional<int64_t> max_shard_bytes_;
};

}  // namespace

std::unique_ptr<Command> make_reshard_command() { return std::make_unique<ReshardCommand>(); }

std::unique_ptr<Command> make_convert_command() { return std::make_unique<ConvertCommand>(); }

}  // namespace shardkit::cli
