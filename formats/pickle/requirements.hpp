/// What must be installed for a pickle to load, beyond any Python with PyTorch and NumPy.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::pickle {

/// The versions and systems that `classes` call for, such as "Python 3.13 or later". Each class is
/// spelled "module.name".
[[nodiscard]] std::vector<std::string> required_versions(const std::set<std::string>& classes);

/// The first few packages that they call for, each as "the package x".
[[nodiscard]] std::vector<std::string> required_packages(const std::set<std::string>& classes);

/// Both of those, for the globals of a pickle.
[[nodiscard]] std::vector<std::string> requirements_of(std::span<const Value> globals);

}  // namespace shardkit::pickle
