/// The least that a readable and writable format needs, from outside the library.
///
/// A toy file is "TOY1" and then, for each tensor, its key, its dtype's name, its shape and its
/// data.
#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::testing {

[[nodiscard]] std::unique_ptr<Format> make_toy_format();

}  // namespace shardkit::testing
