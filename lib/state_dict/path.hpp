/// Where an entry lies in the nested dicts and lists of a state dict.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "lib/base/shared_vector.hpp"

namespace shardkit {

/// One level of a nesting path.
class PathStep {
 public:
  enum class Kind : std::uint8_t {
    name,         ///< A dict's item under a string.
    integer_key,  ///< A dict's item under an integer, as in an optimizer's state.
    position,     ///< A list's item.
    other_key,    ///< A dict's item under any other value, such as a tuple, a float or None.
  };

  PathStep(std::string name) : text_(std::move(name)) {}
  PathStep(const char* name) : text_(name) {}
  [[nodiscard]] static PathStep integer_key(std::int64_t key) { return {Kind::integer_key, key}; }
  [[nodiscard]] static PathStep position(std::int64_t index) { return {Kind::position, index}; }
  /// `encoded` is the key itself, in a form that only the formats understand.
  [[nodiscard]] static PathStep other_key(std::string text, std::string encoded) {
    PathStep step(std::move(text));
    step.kind_ = Kind::other_key;
    step.encoded_key_ = std::move(encoded);
    return step;
  }

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool enters_list() const { return kind_ == Kind::position; }
  /// How this level is spelled in a key.
  [[nodiscard]] const std::string& text() const { return text_; }
  /// The number of an integer key or of a position.
  [[nodiscard]] std::int64_t number() const { return std::stoll(text_); }
  /// The key itself, if the kind is `other_key`.
  [[nodiscard]] const std::string& encoded_key() const { return encoded_key_; }

  // clang-tidy 14 takes the 0 in a defaulted comparison for a pointer.
  // NOLINTNEXTLINE(modernize-use-nullptr)
  friend auto operator<=>(const PathStep&, const PathStep&) = default;

 private:
  PathStep(Kind kind, std::int64_t number) : text_(std::to_string(number)), kind_(kind) {}

  std::string text_;
  Kind kind_ = Kind::name;
  std::string encoded_key_;
};

using NestingPath = std::vector<PathStep>;

/// Joins a path with dots, as flattening a nested dict does.
[[nodiscard]] inline std::string join_path(const NestingPath& path) {
  std::string key;
  for (const PathStep& step : path) {
    if (&step != path.data()) key += '.';
    key += step.text();
  }
  return key;
}

/// A dict or list of the source with no entry anywhere in it, such as the state of plain SGD.
struct EmptyContainer {
  NestingPath path;
  bool is_list = false;
};

/// A path in little memory. Nearly every path joins to its entry's key, so only where that key is
/// cut needs to be kept.
class PackedPath {
 public:
  PackedPath() = default;
  PackedPath(const NestingPath& path, std::string_view key);

  [[nodiscard]] bool empty() const { return bytes_.empty(); }
  /// `key` must be the key that the path was packed with.
  [[nodiscard]] NestingPath unpack(std::string_view key) const;

 private:
  /// Two bytes a step: its kind and its length. A path that does not join to its key is spelled out
  /// instead, after a mark.
  SharedVector<char> bytes_;
};

}  // namespace shardkit
