#include "lib/state_dict/path.hpp"

#include <algorithm>
#include <limits>

namespace shardkit {
namespace {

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

}  // namespace

PackedPath::PackedPath(NestingPath path, std::string_view key) {
  if (!can_be_cut_from(key, path)) {
    whole_ = std::make_shared<NestingPath>(std::move(path));
    return;
  }
  for (const PathStep& step : path) {
    cuts_ += static_cast<char>(step.kind());
    cuts_ += static_cast<char>(step.text().size());
  }
}

NestingPath PackedPath::unpack(std::string_view key) const {
  if (whole_) return *whole_;
  NestingPath path;
  path.reserve(cuts_.size() / 2);
  for (size_t at = 0; at < cuts_.size(); at += 2) {
    const size_t length = static_cast<std::uint8_t>(cuts_[at + 1]);
    std::string text(key.substr(0, length));
    key.remove_prefix(std::min(key.size(), length + 1));
    switch (static_cast<PathStep::Kind>(cuts_[at])) {
      case PathStep::Kind::integer_key:
        path.push_back(PathStep::integer_key(std::stoll(text)));
        break;
      case PathStep::Kind::position: path.push_back(PathStep::position(std::stoll(text))); break;
      default: path.emplace_back(std::move(text));
    }
  }
  return path;
}

}  // namespace shardkit
