/// shardkit-reference DIR: writes the generated files of man/ and completions/ beneath DIR.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <fstream>

#include "cli/help.hpp"
#include "cli/program.hpp"
#include "cli/reference/reference.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

bool OptionFacts::takes_path() const {
  if (is_argument) return names[0] != "KEY";
  return value == "FILE" || value == "CKPT";
}

std::vector<std::string> OptionFacts::choices() const {
  std::vector<std::string> words = split(value.substr(0, value.find('[')), '|');
  std::erase_if(words,
                [](const std::string& word) { return word.empty() || word != lower_case(word); });
  return words;
}

std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

namespace {

CommandFacts gather_facts(const CLI::App& parser, Manual manual) {
  CommandFacts facts{std::move(manual)};
  for (const CLI::Option* option : parser.get_options()) {
    facts.options.push_back(
        {.names = split(option->get_name(option->get_positional(), !option->get_positional()), ','),
         .value = option->get_items_expected_max() > 0 ? option->get_type_name() : "",
         .help = describe_option(*option),
         .brief = option->get_description(),
         .group = option->get_positional() ? "Arguments" : option->get_group(),
         .is_argument = option->get_positional(),
         .required = option->get_required(),
         .repeats = option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll});
  }
  std::stable_partition(facts.options.begin(), facts.options.end(),
                        [](const OptionFacts& option) { return option.is_argument; });
  return facts;
}

void write_reference(const std::string& root) {
  const Program program(/*under_mpi=*/false);
  std::vector<CommandFacts> commands;
  for (const Manual& manual : program.manuals()) {
    commands.push_back(gather_facts(*program.app().get_subcommand(manual.name), manual));
  }
  GeneratedFiles files;
  add_man_pages(commands, files);
  add_completions(commands, files);
  for (const auto& [name, text] : files) {
    const std::string path = fmt::format("{}/{}", root, name);
    std::ofstream file(path, std::ios::binary);
    file << text << std::flush;
    if (!file) throw Error("cannot write " + path);
  }
}

}  // namespace
}  // namespace shardkit::cli

int main(int argc, char** argv) {
  try {
    if (argc != 2) shardkit::cli::throw_usage_error("usage: shardkit-reference DIR");
    shardkit::cli::write_reference(argv[1]);
    return shardkit::cli::kExitOk;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return shardkit::cli::kExitFailed;
  }
}
