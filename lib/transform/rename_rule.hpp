#pragma once

#include <memory>
#include <string>

namespace shardkit {

/// One `REGEX=TEXT`, with the syntax and the results of std::regex_replace for ECMAScript. Its time
/// and memory are bounded, whatever the pattern.
class RenameRule {
 public:
  /// Throws Error if the rule is malformed.
  explicit RenameRule(const std::string& rule);
  ~RenameRule();

  /// `name` with every match replaced. Throws Error if the pattern backtracks too much.
  [[nodiscard]] std::string apply(const std::string& name);

 private:
  class Matcher;

  std::unique_ptr<Matcher> matcher_;
  std::string replacement_;
};

}  // namespace shardkit
