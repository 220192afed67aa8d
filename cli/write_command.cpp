#include "cli/write_command.hpp"

#include <chrono>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/shared_flags.hpp"
#include "cli/signals.hpp"
#include "cli/table.hpp"
#include "formats/rewrite.hpp"
#include "lib/layout/mesh.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::cli {

void WriteCommand::add_paths(Flags& flags) {
  flags.argument("SRC", source_, "The checkpoint to read; it is never changed");
  flags.argument("DST", target_, "Where to write; it appears whole or not at all");
}

void WriteCommand::add_shared_flags(Flags& flags, Session& session) {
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
                   throw_invalid("zstd or zstd:LEVEL");
                 options_.zstd_level = text == "zstd" ? 3 : to_int(text.substr(5), 1, 22);
               });
  flags.flag("--dry-run", options_.dry_run, "Show what would be written, and write nothing");
  flags.flag("--force", options_.force,
             "Replace a checkpoint at DST, once the new one is complete");
  add_resource_flags(flags, session.runtime);
}

int WriteCommand::write(Session& session, std::optional<TargetFormat> format) {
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

int64_t WriteCommand::bytes_of(const RewriteReport& report) const {
  return options_.dry_run ? planned_bytes(report.files) : report.written_bytes;
}

std::string WriteCommand::name_in_report(const OutputFile& file) const {
  return file.name.empty() ? name_of(target_) : file.name;
}

void WriteCommand::print_document(Console& console, const RewriteReport& report) const {
  Json files = Json::array();
  for (const OutputFile& file : report.files) {
    files.push_back({{"name", name_in_report(file)}, {"planned_bytes", file.size}});
  }
  print_json(console, {{"path", target_},
                       {"format", to_string(options_.format)},
                       {"dry_run", options_.dry_run},
                       {"world_size", report.world_size ? Json(*report.world_size) : Json()},
                       {"tensors", report.tensors},
                       {"objects", report.objects},
                       {"bytes", bytes_of(report)},
                       {"files", std::move(files)}});
}

void WriteCommand::print_files(Console& console, const RewriteReport& report) const {
  std::vector<LabelledKey> names;
  for (const OutputFile& file : report.files) {
    names.push_back({name_in_report(file),
                     file.name == ".metadata" ? "written last" : format_bytes(file.size)});
  }
  Table table({"file", "size "});
  for (const FoldedKeys& row : fold_keys(names)) {
    table.add({row.pattern, names[row.members[0]].label});
  }
  table.print(console);
}

void WriteCommand::print_text(Console& console, const RewriteReport& report, double seconds) const {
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

}  // namespace shardkit::cli
