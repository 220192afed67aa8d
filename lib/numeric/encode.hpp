#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "lib/numeric/dtype.hpp"

namespace shardkit {

/// Nothing unless it is a whole number that fits. People write 1e4 for one too.
[[nodiscard]] std::optional<int64_t> as_whole_number(const nlohmann::ordered_json& value);

/// The bytes of one element with the value. Throws a Fault, which says what is wanted, if the type
/// cannot hold it.
[[nodiscard]] std::string encode_element(DType dtype, const nlohmann::ordered_json& value);

}  // namespace shardkit
