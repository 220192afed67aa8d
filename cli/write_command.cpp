#include "cli/write_command.hpp"

#include <chrono>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/plan/output.hpp"
#include "cli/signals.hpp"
#include "cli/table.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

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
  throw_wrong_value("one of {}", join(target_names(), ", "));
}

}  // namespace

void WriteCommand::add_paths(Flags& flags) {
  flags.argument("SRC", source_, "The run, step or checkpoint to read; it is never changed");
  flags.argument("DST", target_,
                 "Where to write, on a disk or under s3://; it appears whole or not at all");
}

void WriteCommand::add_format_flags(Flags& flags, const std::string& fallback) {
  flags.option({.names = "--to",
                .value = join(target_names(), "|"),
                .help = "The format to write; a framework may be followed by :DIALECT",
                .fallback = fallback,
                .required = fallback.empty()},
               [&](const std::string& name) { options_.format = require_target(name); });
  flags.option({"--max-shard-size", "SIZE",
                "With --to hf: the most tensor data in a file of several tensors", "5GB"},
               [&](const std::string& text) { options_.max_shard_bytes = to_size(text); });
}

void WriteCommand::add_shared_flags(Flags& flags, Session& session) {
  add_content_flags(flags, open_, options_);
  flags.flag("--dry-run", options_.dry_run, "Show what would be written, and write nothing");
  flags.flag("--force", options_.force,
             "Replace a checkpoint at the target, once the new one is complete");
  add_resource_flags(flags, session.resources);
}

int WriteCommand::write_source(Session& session, Writer& writer) {
  return write(session, [&] {
    const std::shared_ptr<const Checkpoint> source = session.open(source_, open_);
    session.note_if_beneath(step_path(*source), source_);
    catch_stop_signals();
    return writer(*source, target_, options_, session.resources);
  });
}

int WriteCommand::write(Session& session, const std::function<WriteReport()>& job) {
  const auto started = std::chrono::steady_clock::now();
  open_.dequantize_to = options_.dtype;
  open_.resources = session.resources;
  options_.on_warning = [&](const Finding& warning) { session.console.warn(warning); };
  options_.team = session.team;
  const WriteReport report = job();
  if (!options_.dry_run) session.console.committed_target = target_;
  const double seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  if (session.console.json) {
    print_report_json(session.console, report);
  } else if (!session.console.quiet || options_.dry_run) {
    print_report_text(session.console, report, seconds);
  }
  return kExitOk;
}

int64_t WriteCommand::bytes_of(const WriteReport& report) const {
  if (!options_.dry_run) return report.written_bytes;
  int64_t planned = 0;
  for (const PlannedFile& file : report.files) planned += file.planned_bytes;
  return planned;
}

void WriteCommand::print_report_json(Console& console, const WriteReport& report) const {
  Json files = Json::array();
  for (const PlannedFile& file : report.files) {
    files.push_back({{"name", file.name}, {"planned_bytes", file.planned_bytes}});
  }
  Json document = {{"path", target_},
                   {"format", report.format},
                   {"dry_run", options_.dry_run},
                   {"world_size", report.world_size ? Json(*report.world_size) : Json()},
                   {"tensors", report.tensors},
                   {"objects", report.objects},
                   {"bytes", bytes_of(report)},
                   {"files", std::move(files)},
                   {"actions", actions_json(report.actions)},
                   {"key_actions", key_actions_json(report.key_actions)},
                   {"resumes", report.resumes.empty() ? Json() : Json(report.resumes)}};
  if (console.verbose && !report.mapped.empty()) {
    Json& mapped = document["mapped"] = Json::array();
    for (const MappedKey& one : report.mapped) {
      mapped.push_back({{"key", one.key}, {"from", one.made_from}});
    }
  }
  print_json(console, std::move(document));
}

void WriteCommand::print_files(Console& console, const WriteReport& report) const {
  std::vector<LabelledKey> names;
  for (const PlannedFile& file : report.files) {
    names.push_back(
        {file.name, file.written_last ? "written last" : format_bytes(file.planned_bytes)});
  }
  Table table({{"file"}, {"size", Align::right}});
  for (const FoldedKeys& row : fold_keys(names)) {
    table.add({row.pattern, names[row.members[0]].label});
  }
  table.print(console);
}

void WriteCommand::print_report_text(Console& console, const WriteReport& report,
                                     double seconds) const {
  if (console.verbose && !report.mapped.empty()) {
    Table table({{"tensor"}, {"from", Align::prose}});
    for (const MappedKey& mapped : report.mapped) {
      table.add({printable(mapped.key), printable(mapped.made_from)});
    }
    table.print(console);
    console.line();
  }
  if (options_.dry_run) {
    print_actions(console, report.actions);
    print_key_actions(console, report.key_actions);
    print_files(console, report);
  }
  std::string text = fmt::format("{} {}: {}, ", options_.dry_run ? "would write" : "wrote",
                                 printable(target_), report.format);
  if (report.world_size) text += count_of(*report.world_size, "rank") + ", ";
  // The tensors of parts that are only copied are not counted, and "0 tensors" would alarm.
  if (report.tensors > 0) text += count_of(report.tensors, "tensor") + ", ";
  if (report.objects > 0) text += count_of(report.objects, "object") + ", ";
  text += fmt::format("{} in {}", format_bytes(bytes_of(report)),
                      count_of(std::ssize(report.files), "file"));
  if (!options_.dry_run) text += ", " + format_duration(seconds);
  if (options_.dry_run && options_.zstd_level) text += ", before compression";
  console.line(text);
  if (!report.resumes.empty()) console.line(report.resumes);
}

}  // namespace shardkit::cli
