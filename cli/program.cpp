#include "cli/program.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "cli/command.hpp"
#include "cli/help.hpp"
#include "cli/json_output.hpp"
#include "cli/signals.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

Program::Program(bool under_mpi)
    : app_(std::make_unique<CLI::App>(
          under_mpi ? "Reshard, convert, average and validate checkpoints on several machines, "
                      "under mpirun or srun."
                    : "Inspect, validate, diff and reshard PyTorch distributed checkpoints.",
          under_mpi ? "shardkit-mpi" : "shardkit")) {
  format_help_of(*app_);
  app_->set_help_flag("-h,--help", "Print this help");
  app_->set_version_flag("--version", app_->get_name() + " " SHARDKIT_VERSION, "Print the version");
  app_->require_subcommand(1);
  for (const auto make :
       {make_inspect_command, make_get_command, make_validate_command, make_latest_command,
        make_list_command, make_plan_command, make_diff_command, make_reshard_command,
        make_convert_command, make_average_command}) {
    std::unique_ptr<Command> command = make();
    const Manual manual = command->manual();
    if (under_mpi && !manual.runs_under_mpi) continue;
    CLI::App* parser =
        app_->add_subcommand(manual.name, manual.summary + "\n\n" + manual.description);
    parser->footer(make_footer(manual));
    Flags flags(*parser);
    command->add_flags(flags, session_);
    add_output_flags(flags, session_.console);
    commands_.push_back(std::move(command));
  }
  app_->footer(
      fmt::format("Example:\n  {0}{1} reshard run/step-1000 run/step-1000-w6 --world-size "
                  "6\n\n`{1} COMMAND --help` describes a command.",
                  under_mpi ? "mpirun -n 4 " : "", app_->get_name()));
}

Program::~Program() = default;

std::vector<Manual> Program::manuals() const {
  std::vector<Manual> all;
  for (const auto& command : commands_) all.push_back(command->manual());
  return all;
}

Command* Program::parse(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    session_.console.line(version.what());
    return nullptr;
  } catch (const CLI::Success&) {
    session_.console.print(app_->help());
    return nullptr;
  } catch (const CLI::ParseError& error) {
    explain_usage_error(error);
  }
  const std::string& name = app_->get_subcommands()[0]->get_name();
  const auto chosen = std::ranges::find_if(
      commands_, [&](const auto& command) { return command->manual().name == name; });
  return chosen->get();
}

void Program::explain_usage_error(const std::exception& error) const {
  const std::vector<CLI::App*> chosen = app_->get_subcommands();
  const CLI::App& parser = chosen.empty() ? *app_ : *chosen[0];
  const std::string help = fmt::format("; see `{}{} --help`", app_->get_name(),
                                       chosen.empty() ? "" : " " + parser.get_name());
  std::vector<std::string> known;
  for (const CLI::App* command : parser.get_subcommands({})) known.push_back(command->get_name());
  const std::string commands = join(known, ", ");
  for (const CLI::Option* option : parser.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  const std::vector<std::string> extras = app_->remaining(/*recurse=*/true);
  if (extras.empty() && chosen.empty()) {
    throw_usage_error("a command is needed: {}{}", commands, help);
  }
  if (extras.empty()) throw_usage_error("{}{}", printable(error.what()), help);

  const auto flag = std::find_if(extras.begin(), extras.end(),
                                 [](const std::string& word) { return word.starts_with('-'); });
  const bool is_flag = chosen.empty() ? flag == extras.begin() : flag != extras.end();
  const std::string word = is_flag ? flag->substr(0, flag->find('=')) : extras[0];
  if (std::find(known.begin(), known.end(), word) != known.end()) {
    throw_usage_error("{} goes after the command{}", word, help);
  }
  const std::string hint =
      did_you_mean(word, std::vector<std::string_view>(known.begin(), known.end()));
  const char* problem = chosen.empty() ? "unknown command" : "unexpected argument";
  if (is_flag) problem = "unknown flag";
  throw_usage_error("{} {}{}", problem, quote(word), hint.empty() ? help : hint);
}

int Program::report_failure(const std::exception& error, bool wants_json) {
  Console& console = session_.console;
  const auto* damage = dynamic_cast<const DamagedError*>(&error);
  const std::string message =
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
  std::span<const Finding> findings;
  if (damage != nullptr) {
    findings = damage->findings();
    console.report_damage(findings);
  } else if (const auto* refusal = dynamic_cast<const LossError*>(&error)) {
    findings = refusal->losses();
    console.report_losses(*refusal);
  } else {
    console.error(message);
  }
  try {
    if (wants_json) print_json_error(console, message, findings);
    console.flush();
  } catch (const Error&) {
    // Standard output cannot be written. The failure is already reported on standard error.
  }
  return damage == nullptr || are_inconclusive(damage->findings()) ? kExitFailed : kExitNegative;
}

int Program::run(int argc, char** argv, Team* team) {
  prepare_process();
  session_.team = team;
  session_.console.silent = !session_.leads();
  session_.resources.cancel = &cancel_flag();
  session_.resources.memory_bytes = default_memory_bytes();
  Command* command = nullptr;
  try {
    command = parse(argc, argv);
    session_.resources.progress = session_.console.progress_callback();
    const int status = command != nullptr ? command->run(session_) : kExitOk;
    session_.console.flush();
    return status;
  } catch (const std::exception& error) {
    // Every member has the same arguments, so one is enough to say what is wrong with them.
    if (command == nullptr && !session_.leads()) return kExitFailed;
    // Parsing may be what failed, so look for the flag among the raw arguments.
    const bool wants_json = std::find(argv, argv + argc, std::string_view("--json")) != argv + argc;
    const int status = report_failure(error, wants_json);
    threw_ = command != nullptr;
    return status;
  }
}

}  // namespace shardkit::cli
