/// How a command declares its arguments. It is a thin front for CLI11, whose header is heavy; the
/// help, the man pages and the completions all come from what is declared here.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "shardkit/error.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace shardkit::cli {

/// Throws the Error for a command line that asks for something impossible. The exit status is 2.
template <class... Args>
[[noreturn]] void throw_usage_error(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// An option's value is wrong. The text says what it should have been, such as "a number from 0
/// up", and Flags adds the option's name and the value.
class WrongValue : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void throw_wrong_value(fmt::format_string<Args...> format, Args&&... args) {
  throw WrongValue(fmt::format(format, std::forward<Args>(args)...));
}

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

  /// Sets the heading under which the help lists the options that follow.
  void group(std::string title) { group_ = std::move(title); }

  void argument(const std::string& name, std::string& target, const std::string& help,
                bool required = true);
  /// Adds a positional argument that takes one or more values.
  void arguments(const std::string& name, std::vector<std::string>& target,
                 const std::string& help);
  void flag(const std::string& names, bool& target, const std::string& help);

  /// `take` gets each value, and may throw WrongValue.
  void option(const FlagSpec& option, std::function<void(const std::string&)> take);
  void option(const FlagSpec& option, std::string& target);
  void option(FlagSpec option, std::vector<std::string>& target);

  /// Adds an option whose value is one of `words`, which the help shows in place of
  /// FlagSpec::value.
  void choice(FlagSpec option, const std::vector<std::string>& words,
              std::function<void(const std::string&)> take);

  /// At most one of these options may be given.
  void exclusive(const std::vector<std::string>& names);
  /// The option `name` may be given only together with `other`.
  void needs(const std::string& name, const std::string& other);

 private:
  CLI::App& app_;
  std::string group_ = "Options";
};

// Each of these parses an option's value, and throws WrongValue if it does not fit.
[[nodiscard]] int to_int(const std::string& text, int least, int most);
[[nodiscard]] int64_t to_size(const std::string& text);
[[nodiscard]] double to_non_negative(const std::string& text);

}  // namespace shardkit::cli
