/// The text of --help.
#pragma once

#include <string>

#include "cli/command.hpp"

namespace shardkit::cli {

/// Makes `app` and the commands that are added to it later print their help in 80 columns, with
/// defaults.
void format_help_of(CLI::App& app);

/// The end of a command's help: its examples and its exit statuses.
[[nodiscard]] std::string make_footer(const Manual& manual);

/// An option's help with its default and the like, as the help and the man pages give it.
[[nodiscard]] std::string describe_option(const CLI::Option& option);

}  // namespace shardkit::cli
