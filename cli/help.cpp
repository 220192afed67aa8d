#include "cli/help.hpp"

#include <CLI/CLI.hpp>

#include "cli/wrap.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

constexpr size_t kHelpWidth = 80;
constexpr size_t kHelpColumn = 28;

class HelpFormatter final : public CLI::Formatter {
 public:
  HelpFormatter() {
    label("Positionals", "Arguments");
    label("Subcommands", "Commands");
    label("SUBCOMMAND", "COMMAND");
  }

  std::string make_description(const CLI::App* app) const override {
    return wrap(app->get_description(), kHelpWidth, 0) + "\n\n";
  }

  std::string make_option(const CLI::Option* option, bool is_positional) const override {
    return item(
        fmt::format("{} {}", join(split(make_option_name(option, is_positional), ','), ", "),
                    option->get_type_name()),
        describe_option(*option));
  }

  std::string make_subcommand(const CLI::App* command) const override {
    const std::string& description = command->get_description();
    return fmt::format("  {:<10}{}\n", command->get_name(),
                       description.substr(0, description.find('\n')));
  }

 private:
  static std::string item(std::string term, const std::string& help) {
    while (term.ends_with(' ')) term.pop_back();
    constexpr size_t kIndent = 2;
    constexpr size_t kLeastGap = 2;
    const bool fits = kIndent + term.size() + kLeastGap <= kHelpColumn;
    const std::string lead = fits ? fmt::format("  {:<{}}", term, kHelpColumn - kIndent)
                                  : fmt::format("  {}\n{:{}}", term, "", kHelpColumn);
    return lead + wrap(help, kHelpWidth, kHelpColumn) + "\n";
  }
};

}  // namespace

void format_help_of(CLI::App& app) { app.formatter(std::make_shared<HelpFormatter>()); }

std::string make_footer(const Manual& manual) {
  std::string text = "Examples:";
  for (const Manual::Example& example : manual.examples) {
    text += fmt::format("\n  # {}\n  {}", example.purpose, example.command);
  }
  return text + "\n\n" +
         wrap(fmt::format("Exit status: 0 if {}; 1 if {}; 2 if the job could not be done.",
                          manual.exit_ok, manual.exit_negative),
              kHelpWidth, 0);
}

std::string describe_option(const CLI::Option& option) {
  std::string text = option.get_description();
  const bool takes_value = option.get_items_expected_max() != 0;
  if (!takes_value) return text;
  if (!option.get_default_str().empty()) {
    text += fmt::format(" (default: {})", option.get_default_str());
  }
  if (option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll) text += " (repeatable)";
  return option.get_required() && !option.get_positional() ? text + " (required)" : text;
}

}  // namespace shardkit::cli
