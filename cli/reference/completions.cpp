#include "cli/reference/reference.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

constexpr std::string_view kNotice =
    "# Made by `./dev reference` from the command line's definitions. Do not edit.\n";

std::string single_quoted(const std::string& text) {
  return "'" + replace_all(text, "'", "'\\''") + "'";
}

std::string command_names(const std::vector<CommandFacts>& commands) {
  std::vector<std::string> names;
  for (const CommandFacts& command : commands) names.push_back(command.manual.name);
  return join(names, " ");
}

std::string bash_case(const CommandFacts& command) {
  std::vector<std::string> flags;
  std::string values;
  for (const OptionFacts& option : command.options) {
    if (option.is_argument) continue;
    flags.insert(flags.end(), option.names.begin(), option.names.end());
    if (option.value.empty()) continue;
    values += fmt::format("        {}) {} ;;\n", join(option.names, " | "),
                          option.takes_path()
                              ? "_shardkit_paths"
                              : fmt::format("_shardkit_words '{}'", join(option.choices(), " ")));
  }
  return fmt::format(
      "    {})\n      case $previous in\n{}        *) _shardkit_flags_or_paths '{}' ;;\n      "
      "esac\n      ;;\n",
      command.manual.name, values, join(flags, " "));
}

std::string bash_script(const std::vector<CommandFacts>& commands) {
  std::string cases;
  for (const CommandFacts& command : commands) cases += bash_case(command);
  return fmt::format(R"(# shellcheck shell=bash
{}
_shardkit_words() {{
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "$current")
}}

# With no answer from us, this makes bash complete paths itself, with all its quoting.
_shardkit_paths() {{
  compopt -o default
}}

_shardkit_flags_or_paths() {{
  if [[ $current == -* ]]; then _shardkit_words "$1"; else _shardkit_paths; fi
}}

_shardkit() {{
  local current=$2 previous=$3
  COMPREPLY=()
  # bash splits --flag=value into three words.
  [[ $previous == = ]] && previous=${{COMP_WORDS[COMP_CWORD - 2]}}
  if ((COMP_CWORD == 1)); then
    _shardkit_words '{} --help --version'
    return
  fi
  case ${{COMP_WORDS[1]}} in
{}  esac
}}

complete -F _shardkit shardkit
)",
                     kNotice, command_names(commands), cases);
}

/// How zsh completes the option's value. A lone space tells it to offer nothing.
std::string zsh_action(const OptionFacts& option) {
  if (option.takes_path()) return "_files";
  if (option.choices().empty()) return " ";
  return "(" + join(option.choices(), " ") + ")";
}

std::string zsh_spec(const OptionFacts& option, const std::string& name) {
  const std::string action = zsh_action(option);
  if (option.is_argument) return fmt::format("{}:{}:{}", option.repeats ? "*" : "", name, action);
  const std::string help =
      replace_all(replace_all(replace_all(option.brief, "[", "\\["), "]", "\\]"), ":", "\\:");
  const std::string repeats = option.repeats ? "*" : "";
  if (option.value.empty()) return fmt::format("{}[{}]", name, help);
  return fmt::format("{}{}{}[{}]:{}:{}", repeats, name, name.starts_with("--") ? "=" : "+", help,
                     replace_all(option.value, ":", "\\:"), action);
}

std::string zsh_script(const std::vector<CommandFacts>& commands) {
  std::string summaries;
  std::string cases;
  for (const CommandFacts& command : commands) {
    summaries +=
        fmt::format("    {}\n", single_quoted(command.manual.name + ":" + command.manual.summary));
    cases += fmt::format("  {})\n    _arguments", command.manual.name);
    for (const OptionFacts& option : command.options) {
      for (const std::string& name : option.names) {
        cases += " \\\n      " + single_quoted(zsh_spec(option, name));
      }
    }
    cases += "\n    ;;\n";
  }
  return fmt::format(R"(#compdef shardkit
{}
if (( CURRENT == 2 )); then
  local -a subcommands=(
{}    '--help:Print the help'
    '--version:Print the version'
  )
  _describe command subcommands
  return
fi

shift words
(( CURRENT-- ))
case $words[1] in
{}esac
)",
                     kNotice, summaries, cases);
}

std::string fish_line(const std::string& command, const OptionFacts& option) {
  std::string line =
      fmt::format("complete -c shardkit -n '__fish_seen_subcommand_from {}'", command);
  for (const std::string& name : option.names) {
    line += name.starts_with("--") ? " -l " + name.substr(2) : " -s " + name.substr(1);
  }
  if (!option.value.empty()) line += option.takes_path() ? " -r -F" : " -x";
  if (!option.choices().empty()) line += " -a " + single_quoted(join(option.choices(), " "));
  return line + " -d " + single_quoted(option.brief) + "\n";
}

std::string fish_script(const std::vector<CommandFacts>& commands) {
  std::string out = fmt::format(
      "{}\ncomplete -c shardkit -n __fish_use_subcommand -f -l help -d 'Print the help'\n"
      "complete -c shardkit -n __fish_use_subcommand -f -l version -d 'Print the version'\n",
      kNotice);
  for (const CommandFacts& command : commands) {
    out += fmt::format("\ncomplete -c shardkit -n __fish_use_subcommand -f -a {} -d {}\n",
                       command.manual.name, single_quoted(command.manual.summary));
    for (const OptionFacts& option : command.options) {
      if (!option.is_argument) out += fish_line(command.manual.name, option);
    }
  }
  return out;
}

}  // namespace

void add_completions(const std::vector<CommandFacts>& commands, GeneratedFiles& files) {
  files["completions/shardkit.bash"] = bash_script(commands);
  files["completions/shardkit.zsh"] = zsh_script(commands);
  files["completions/shardkit.fish"] = fish_script(commands);
}

}  // namespace shardkit::cli
