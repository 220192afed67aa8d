/// What the globals of a pickle, which are the classes and functions that it names, tell about
/// loading it: whether that is dangerous, and what must be installed besides PyTorch and NumPy.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// The names of those `globals` that run programs or code, or touch files or the network.
/// Only the first few are returned, sorted.
[[nodiscard]] std::vector<std::string> suspect_callables(std::span<const Value> globals);

/// The versions and systems that `classes` call for, such as "Python 3.13 or later". Each class is
/// spelled "module.name".
[[nodiscard]] std::vector<std::string> required_versions(const std::set<std::string>& classes);

/// The first few packages that `classes` call for, each as "the package x".
[[nodiscard]] std::vector<std::string> required_packages(const std::set<std::string>& classes);

/// The required versions and then the required packages, for the globals of a pickle.
[[nodiscard]] std::vector<std::string> requirements_of(std::span<const Value> globals);

}  // namespace shardkit::pickle
