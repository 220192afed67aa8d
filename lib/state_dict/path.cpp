#include "lib/state_dict/path.hpp"

#include <algorithm>
#include <limits>

#include "lib/base/bytes.hpp"

namespace shardkit {
namespace {

/// No kind of step has this number.
constexpr char kSpelledOut = 0x7f;

bool can_be_cut_from(std::string_view key, const NestingPath& path) {
  for (const PathStep& step : path) {
    const std::string& text = step.text();
    if (step.kind() == PathStep::Kind::other_key ||
        text.size() > std::numeric_limits<std::uint8_t>::max() || !key.starts_with(text)) {
      return false;
    }
    key.remove_prefix(std::min(key.size(), text.size() + 1));
  }
  return true;
}

PathStep step_of_kind(PathStep::Kind kind, std::string text, std::string_view encoded_key = {}) {
  switch (kind) {
    case PathStep::Kind::integer_key: return PathStep::integer_key(std::stoll(text));
    case PathStep::Kind::position: return PathStep::position(std::stoll(text));
    case PathStep::Kind::other_key:
      return PathStep::other_key(std::move(text), std::string(encoded_key));
    default: return {std::move(text)};
  }
}

}  // namespace

PackedPath::PackedPath(const NestingPath& path, std::string_view key) {
  if (can_be_cut_from(key, path)) {
    bytes_.reserve(2 * path.size());
    for (const PathStep& step : path) {
      bytes_.push_back(static_cast<char>(step.kind()));
      bytes_.push_back(static_cast<char>(step.text().size()));
    }
    return;
  }
  std::string spelled(1, kSpelledOut);
  for (const PathStep& step : path) {
    append(spelled, step.kind());
    append_sized(spelled, step.text());
    append_sized(spelled, step.encoded_key());
  }
  std::ranges::copy(spelled, bytes_.grow(spelled.size()));
}

NestingPath PackedPath::unpack(std::string_view key) const {
  NestingPath path;
  ByteReader reader({bytes_.data(), bytes_.size()}, "a path");
  if (reader.rest().starts_with(kSpelledOut)) {
    for (reader.take(1); !reader.done();) {
      const auto kind = reader.take<PathStep::Kind>();
      std::string text(reader.take_sized());
      path.push_back(step_of_kind(kind, std::move(text), reader.take_sized()));
    }
    return path;
  }
  path.reserve(bytes_.size() / 2);
  while (!reader.done()) {
    const auto kind = reader.take<PathStep::Kind>();
    const size_t length = reader.take<std::uint8_t>();
    path.push_back(step_of_kind(kind, std::string(key.substr(0, length))));
    key.remove_prefix(std::min(key.size(), length + 1));
  }
  return path;
}

}  // namespace shardkit
