#include <algorithm>

#include "cli/reference/reference.hpp"
#include "cli/wrap.hpp"
#include "lib/base/text.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit::cli {
namespace {

/// Escapes the characters that roff would interpret or restyle.
std::string roff(std::string text) {
  text = replace_all(text, "\\", "\\e");
  text = replace_all(text, "-", "\\-");
  text = replace_all(text, "'", "\\(aq");
  return replace_all(text, "`", "\\(ga");
}

/// Escapes and wraps a paragraph. No line may start with a dot, and mandoc warns of long lines.
std::string roff_prose(const std::string& text) {
  constexpr size_t kLineWidth = 76;
  return replace_all(wrap(roff(text), kLineWidth, 0), "\n.", "\n\\&.") + "\n";
}

std::string man_header(const std::string& name, std::string summary) {
  std::string title = name;
  std::transform(title.begin(), title.end(), title.begin(),
                 [](char letter) { return static_cast<char>(std::toupper(letter)); });
  summary[0] = lower_case(summary)[0];
  return fmt::format(
      ".\\\" Made by `./dev reference` from the command line's definitions. Do not edit.\n"
      ".TH {} 1 " SHARDKIT_DATE " \"shardkit " SHARDKIT_VERSION
      "\" \"User Commands\"\n.SH NAME\n{}",
      title, roff_prose(fmt::format("{} - {}", name, summary)));
}

std::string man_item(const std::string& term, const std::string& text) {
  return fmt::format(".TP\n{}\n{}", term, roff_prose(text));
}

std::string man_examples(const std::vector<Manual::Example>& examples) {
  std::string out = ".SH EXAMPLES\n";
  for (const Manual::Example& example : examples) {
    const std::string purpose = example.purpose + (example.purpose.ends_with('?') ? "" : ":");
    out += fmt::format("{}{}.IP\n.EX\n{}\n.EE\n", &example == examples.data() ? "" : ".PP\n",
                       roff_prose(purpose), roff(example.command));
  }
  return out;
}

std::string man_exit_statuses(const std::string& ok, const std::string& negative) {
  return ".SH EXIT STATUS\n" + man_item(".B 0", "If " + ok + ".") +
         man_item(".B 1", "If " + negative + ".") +
         man_item(".B 2",
                  "If the job could not be done: bad usage, no such path, a failed read or write, "
                  "or an unsupported format.");
}

std::string command_page(const CommandFacts& command) {
  const Manual& manual = command.manual;
  std::string out = man_header("shardkit-" + manual.name, manual.summary) +
                    fmt::format(".SH SYNOPSIS\n.B shardkit {}\n", manual.name);
  for (const OptionFacts& option : command.options) {
    if (option.is_argument) {
      out += fmt::format("{} {}{}{}\n", option.required ? ".I" : ".RI [", option.names[0],
                         option.repeats ? "..." : "", option.required ? "" : " ]");
    }
    if (!option.is_argument && option.required) {
      out += fmt::format(".BI {} \" {}\"\n", roff(option.names.back()), option.value);
    }
  }
  out += ".RI [ OPTIONS ]\n.SH DESCRIPTION\n" + roff_prose(manual.description);
  if (manual.runs_under_mpi) {
    out +=
        ".PP\n" +
        roff_prose("shardkit-mpi takes this command too, and shares the work among its processes.");
  }
  out += ".SH OPTIONS\n";
  std::string group;
  for (const OptionFacts& option : command.options) {
    if (option.group != group) out += fmt::format(".SS {}\n", option.group);
    group = option.group;
    const std::string term =
        fmt::format("\\f{}{}\\fR", option.is_argument ? 'I' : 'B', roff(join(option.names, ", ")));
    out += man_item(
        option.value.empty() ? term : fmt::format("{} \\fI{}\\fR", term, roff(option.value)),
        option.help + ".");
  }
  return out + man_exit_statuses(manual.exit_ok, manual.exit_negative) +
         man_examples(manual.examples) +
         ".SH SEE ALSO\n.BR shardkit (1),\n.BR shardkit\\-layout (5)\n";
}

/// The titles of all formats, as in "a, b and c".
std::string format_titles() {
  std::vector<std::string> titles;
  for (const FormatInfo& format : list_formats()) titles.push_back(format.title);
  return join(std::span(titles).first(titles.size() - 1), ", ") + " and " + titles.back();
}

std::string overview_page(const std::vector<CommandFacts>& commands) {
  std::string out =
      man_header("shardkit", "Inspect, validate, diff, reshard and convert PyTorch checkpoints") +
      ".SH SYNOPSIS\n.B shardkit\n.I COMMAND\n.RI [ ARGUMENTS ]\n.br\n.B mpirun shardkit\\-mpi\n"
      ".BR reshard | convert | average | validate\n.RI [ ARGUMENTS ]\n.SH DESCRIPTION\n" +
      roff_prose(
          "shardkit reads " + format_titles() +
          ", from a local path or an s3:// URL. It needs no Python, runs nothing from a "
          "pickle, and never changes what it reads. What it writes appears whole or not at all.") +
      ".SH COMMANDS\n";
  std::vector<Manual::Example> examples;
  for (const CommandFacts& command : commands) {
    out += man_item(fmt::format(".BR shardkit\\-{} (1)", command.manual.name),
                    command.manual.summary + ".");
    if (command.manual.runs_under_mpi) examples.push_back(command.manual.examples[0]);
  }
  out += ".SH ENVIRONMENT\n" +
         man_item(".B NO_COLOR", "Turns colour off, unless --color always is given.") +
         man_item(".B TMPDIR",
                  "Where a command that only reads may unpack a compressed record that does not "
                  "fit --memory.") +
         man_item(".BR AWS_ACCESS_KEY_ID \", \" AWS_SECRET_ACCESS_KEY \", \" AWS_SESSION_TOKEN",
                  "Credentials for S3. With none here or in the profile, it reads anonymously.") +
         man_item(".B AWS_PROFILE", "A profile in ~/.aws/credentials and ~/.aws/config.") +
         man_item(".BR AWS_REGION \", \" AWS_ENDPOINT_URL",
                  "The bucket's region, and a server other than AWS.");
  return out +
         man_exit_statuses("the job is done, the checkpoint is sound, or the two are equal",
                           "the checkpoint is damaged, or the two differ") +
         man_examples(examples) + ".SH SEE ALSO\n.BR shardkit\\-layout (5)\n";
}

}  // namespace

void add_man_pages(const std::vector<CommandFacts>& commands, GeneratedFiles& files) {
  files["man/shardkit.1"] = overview_page(commands);
  for (const CommandFacts& command : commands) {
    files[fmt::format("man/shardkit-{}.1", command.manual.name)] = command_page(command);
  }
}

}  // namespace shardkit::cli
