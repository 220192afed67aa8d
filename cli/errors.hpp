#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "shardkit/error.hpp"

namespace shardkit::cli {

/// The command line asks for something that cannot be done: exit status 2.
template <class... Args>
[[noreturn]] void throw_usage_error(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// An option's value is wrong. The text says what it should have been, and Flags adds the rest.
class WrongValue : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void throw_wanted(fmt::format_string<Args...> format, Args&&... args) {
  throw WrongValue(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace shardkit::cli
