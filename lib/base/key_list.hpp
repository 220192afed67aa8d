#pragma once

#include <cstdint>
#include <new>
#include <string>
#include <string_view>
#include <vector>

namespace shardkit {

/// Keys end to end in one buffer, which takes half the memory of a string for each.
class KeyList {
 public:
  [[nodiscard]] size_t size() const { return ends_.size(); }
  [[nodiscard]] bool empty() const { return ends_.empty(); }

  /// The view is valid until the next push_back().
  std::string_view operator[](size_t index) const {
    const size_t begin = index == 0 ? 0 : ends_[index - 1];
    return {text_.data() + begin, ends_[index] - begin};
  }

  void push_back(std::string_view key) {
    if (text_.size() + key.size() > UINT32_MAX) throw std::bad_alloc();
    text_ += key;
    ends_.push_back(static_cast<std::uint32_t>(text_.size()));
  }

  void shrink_to_fit() {
    text_.shrink_to_fit();
    ends_.shrink_to_fit();
  }

  [[nodiscard]] std::vector<std::string> strings() const {
    std::vector<std::string> keys;
    for (size_t i = 0; i < size(); ++i) keys.emplace_back((*this)[i]);
    return keys;
  }

 private:
  std::string text_;
  std::vector<std::uint32_t> ends_;
};

}  // namespace shardkit
