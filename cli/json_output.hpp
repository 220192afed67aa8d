/// The JSON values that several commands print. docs/json.md describes them.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>

#include "cli/console.hpp"

namespace shardkit::cli {

[[nodiscard]] nlohmann::ordered_json box_json(const Box& box);
[[nodiscard]] nlohmann::ordered_json findings_json(std::span<const Finding> findings);

/// A number, or "nan", "inf" or "-inf", which JSON cannot spell.
[[nodiscard]] nlohmann::ordered_json number_json(double number);

/// Prints the command's one document, with the warnings so far under "warnings".
void print_json(Console& console, nlohmann::ordered_json document);

void print_json_error(Console& console, const std::string& message,
                      std::span<const Finding> findings);

}  // namespace shardkit::cli
