/// Whether Python could make the objects of a DCP index.
///
/// The decoder calls nothing, so it takes any name and any arguments. PyTorch imports each name and
/// calls it. For the *stock* classes, which are those of PyTorch, Python and the known frameworks,
/// a table says what that takes. Nothing is known of other classes, so they pass.
#pragma once

#include <string>
#include <vector>

#include "formats/pickle/decode.hpp"

namespace shardkit::dcp {

/// Throws Fault if the index has a garbled stock name, or an object that its class would refuse.
/// Returns the names that it takes from PyTorch's own modules and that no known version has.
[[nodiscard]] std::vector<std::string> check_classes(const pickle::Decoded& index);

/// Throws Fault if `object` is of a stock class other than the one called `name`.
void require_class(pickle::Value object, std::string_view name);

}  // namespace shardkit::dcp
