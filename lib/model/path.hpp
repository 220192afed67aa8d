/// Where an entry lies in the nested dicts and lists of a state dict.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace shardkit {

class PathStep {
 public:
  enum class Kind : std::uint8_t {
    name,         ///< A dict's item under a string.
    integer_key,  ///< A dict's item under an integer, as in an optimizer's state.
    position,     ///< A list's item.
  };

  PathStep(std::string name) : text_(std::move(name)) {}
  PathStep(const char* name) : text_(name) {}
  [[nodiscard]] static PathStep integer_key(std::int64_t key) { return {Kind::integer_key, key}; }
  [[nodiscard]] static PathStep position(std::int64_t index) { return {Kind::position, index}; }

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool enters_list() const { return kind_ == Kind::position; }
  /// The step as a key spells it.
  [[nodiscard]] const std::string& text() const { return text_; }
  /// Of an integer key or a position.
  [[nodiscard]] std::int64_t number() const { return std::stoll(text_); }

  friend auto operator<=>(const PathStep&, const PathStep&) = default;

 private:
  PathStep(Kind kind, std::int64_t number) : text_(std::to_string(number)), kind_(kind) {}

  std::string text_;
  Kind kind_ = Kind::name;
};

using NestingPath = std::vector<PathStep>;

/// The key that flattening a state dict makes of a path.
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

}  // namespace shardkit
