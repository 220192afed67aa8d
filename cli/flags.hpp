/// How a command declares its arguments. It is a thin front for CLI11, whose header is heavy; the
/// help, the man pages and the completions all come from what is declared here.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "lib/support/errors.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace shardkit::cli {

struct FlagSpec {
  std::string names;  ///< "-o,--output"
  /// "N"; or "a|b" for a choice, which is then checked; "FILE" and "CKPT" complete as paths.
  std::string value;
  std::string help;
  std::string fallback;  ///< The default, as the help shows it.
  bool repeats = false;
  bool required = false;
};

class Flags {
 public:
  explicit Flags(CLI::App& app) : app_(app) {}

  /// The heading of the options that follow.
  void group(std::string title) { group_ = std::move(title); }

  void argument(const std::string& name, std::string& target, const std::string& help,
                bool required = true);
  void flag(const std::string& names, bool& target, const std::string& help);

  /// `take` gets each value, and throws Fault with what it should have been.
  void option(const FlagSpec& option, std::function<void(const std::string&)> take);
  void option(const FlagSpec& option, std::string& target);
  void option(FlagSpec option, std::vector<std::string>& target);

  /// At most one of these may be given.
  void exclusive(const std::vector<std::string>& names);
  void needs(const std::string& name, const std::string& other);

 private:
  CLI::App& app_;
  std::string group_ = "Options";
};

// Each throws a Fault that says what is wanted.
[[nodiscard]] int to_int(const std::string& text, int least, int most);
[[nodiscard]] int64_t to_size(const std::string& text);
[[nodiscard]] double to_non_negative(const std::string& text);

}  // namespace shardkit::cli
