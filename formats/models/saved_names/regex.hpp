/// The regular expressions of transformers' conversion table, which has lookarounds.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

namespace shardkit::models::saved_names {

/// Only for built-in patterns: unlike a RenameRule, it does not count its steps.
class Regex {
 public:
  /// Both are views of the text that was searched.
  struct Match {
    std::string_view whole;
    std::string_view first_group;
  };

  explicit Regex(std::string_view pattern);
  Regex(Regex&& other) noexcept;
  Regex& operator=(Regex&& other) noexcept;
  ~Regex();

  /// The leftmost match. Throws Error if the text makes the regex backtrack too much.
  [[nodiscard]] std::optional<Match> search(std::string_view text);

 private:
  struct Compiled;

  std::unique_ptr<Compiled> compiled_;
};

}  // namespace shardkit::models::saved_names
