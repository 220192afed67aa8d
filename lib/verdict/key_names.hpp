#pragma once

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "lib/format/frameworks.hpp"

namespace shardkit {

/// Looks for the patterns of one of the profiles' word lists among the names between a key's dots.
/// Many keys have few names, so each name is matched only once.
class KeyNames {
 public:
  explicit KeyNames(WordList kind) : patterns_(frameworks().words(kind)) {}

  /// `key` must outlive this object.
  [[nodiscard]] bool are_in(std::string_view key) {
    while (!key.empty()) {
      const std::string_view text = key.substr(0, key.find('.'));
      key.remove_prefix(std::min(text.size() + 1, key.size()));
      const auto [known, is_new] = matches_.try_emplace(text);
      if (is_new) {
        const Name name(text);
        known->second = std::ranges::any_of(
            patterns_, [&](const auto& pattern) { return name.matches(pattern); });
      }
      if (known->second) return true;
    }
    return false;
  }

 private:
  std::span<const std::string> patterns_;
  std::unordered_map<std::string_view, bool> matches_;
};

}  // namespace shardkit
