/// How a command declares its arguments. It is a thin front for CLI11, whose header is heavy; the
/// help, the man pages and the completions all come from what is declared here.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "cli/errors.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace shardkit::cli {

struct FlagSpec {
  std::string names;  ///< "-o,--output"
  /// What the help calls its value, such as "N". The completions offer paths for "FILE" and "CKPT".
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
  /// A positional argument that takes one or more values.
  void arguments(const std::string& name, std::vector<std::string>& target,
                 const std::string& help);
  void flag(const std::string& names, bool& target, const std::string& help);

  /// `take` gets each value, and may throw WrongValue.
  void option(const FlagSpec& option, std::function<void(const std::string&)> take);
  void option(const FlagSpec& option, std::string& target);
  void option(FlagSpec option, std::vector<std::string>& target);

  /// An option whose value is one of `words`, which the help shows in place of FlagSpec::value.
  void choice(FlagSpec option, const std::vector<std::string>& words,
              std::function<void(const std::string&)> take);

  /// At most one of these may be given.
  void exclusive(const std::vector<std::string>& names);
  /// The option `name` may be given only together with `other`.
  void needs(const std::string& name, const std::string& other);

 private:
  CLI::App& app_;
  std::string group_ = "Options";
};

// Each throws WrongValue.
[[nodiscard]] int to_int(const std::string& text, int least, int most);
[[nodiscard]] int64_t to_size(const std::string& text);
[[nodiscard]] double to_non_negative(const std::string& text);

}  // namespace shardkit::cli
