/// What the names of files and folders say of runs and steps.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lib/format/conventions.hpp"

namespace shardkit {

/// The name with `#` for each of its numbers. The digits of a dtype, as in "bf16", stay.
[[nodiscard]] std::string family_of(std::string_view name);

/// The family as findings show it, with `*` for each number.
[[nodiscard]] std::string shown_family_of(std::string_view name);

/// The name without its numbers and the signs before them, so that "rng.pt" and "rng_0.pt" are in
/// the same group.
[[nodiscard]] std::string group_of(std::string_view name);
[[nodiscard]] std::vector<int64_t> numbers_in(std::string_view name);

/// Whether the family of the last name in `path` matches one of the conventions' globs.
[[nodiscard]] bool is_named_as(std::span<const std::string_view> globs, const std::string& path);

/// Whether a number in the name follows a word such as "step", or the name has no words.
[[nodiscard]] bool counts_steps(const std::string& name);

/// Whether the name has one of these lower-case words, between other characters than letters.
[[nodiscard]] bool has_word(const std::string& name, std::span<const std::string_view> words);

/// Null unless this one name is that of a model-parallel piece.
[[nodiscard]] const PiecePattern* piece_pattern_of(const std::string& name);

/// Whether any name in the path marks an optimizer, a scheduler or the like.
[[nodiscard]] bool names_training_state(const std::string& path);

/// As summarize_keys(), but with room for all the files of any ordinary step.
[[nodiscard]] std::string summarize_names(std::span<const std::string> names);

/// Whether any name in the path starts with a dot.
[[nodiscard]] bool is_hidden(const std::string& path);

}  // namespace shardkit
