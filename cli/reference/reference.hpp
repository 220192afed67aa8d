/// The man pages and the completions, made from the command line's own definitions.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.hpp"

namespace shardkit::cli {

struct OptionFacts {
  std::vector<std::string> names;  ///< "-o", "--output"; or an argument's name.
  std::string value;               ///< Empty for a flag or an argument.
  std::string help;
  std::string brief;  ///< The help without its default.
  std::string group;
  bool is_argument = false;
  bool required = false;
  bool repeats = false;

  [[nodiscard]] bool takes_path() const;
  /// The lower-case words among the alternatives of `value`: "largest" of "D|largest".
  [[nodiscard]] std::vector<std::string> choices() const;
};

struct CommandFacts {
  Manual manual;
  std::vector<OptionFacts> options;
};

/// The text of each file, by its path from the top of the source tree.
using GeneratedFiles = std::map<std::string, std::string>;

void add_man_pages(const std::vector<CommandFacts>& commands, GeneratedFiles& files);
void add_completions(const std::vector<CommandFacts>& commands, GeneratedFiles& files);

[[nodiscard]] std::string replace_all(std::string text, std::string_view from, std::string_view to);

}  // namespace shardkit::cli
