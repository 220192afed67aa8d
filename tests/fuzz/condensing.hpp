#pragma once

#include <optional>
#include <string_view>

namespace shardkit::fuzz {

/// Zeros to put after a pickle, since the skimmer leaves the last few KiB to the decoder.
constexpr size_t kSkimmerPadding = 8192;

/// Decodes `pickled` plainly, and again with every object condensed, and says whether the values
/// are the same. Nothing if the condensing decoder refuses it, or it cannot be written back.
[[nodiscard]] std::optional<bool> condensing_changes_nothing(std::string_view pickled);

}  // namespace shardkit::fuzz
