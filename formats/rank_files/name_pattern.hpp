/// How the name of a rank's file depends on that rank.
#pragma once

#include <string>
#include <vector>

#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

/// A run of digits in a name, with the text since the one before it.
struct NameField {
  enum class Role : std::uint8_t { constant, rank, coordinate, world_size };

  std::string before;
  std::string digits;
  Role role = Role::constant;
  int64_t first = 0;  ///< The number that stands for rank 0, or for coordinate 0.
  std::string axis;   ///< Of a coordinate.

  /// Negative if it is too large to count anything.
  [[nodiscard]] int64_t number() const;
  /// The letters before it, in lower case: "rank" in "model_rank_0".
  [[nodiscard]] std::string word() const;
  [[nodiscard]] bool follows_rank_word() const;
  [[nodiscard]] bool follows_step_word() const;
  [[nodiscard]] bool follows_world_size_word() const;
  /// The axis that the text before it names, in a mesh of several.
  [[nodiscard]] std::optional<size_t> named_axis(const Mesh& mesh) const;
};

struct NamePattern {
  std::vector<NameField> fields;
  std::string ending;

  /// Every field is constant. Padding with zeros is kept for whatever role a field gets.
  [[nodiscard]] static NamePattern of(std::string_view name);

  /// The name with `#` for each number.
  [[nodiscard]] std::string skeleton() const;
  /// What the files are called, their ranks aside: "model" for "model_rank0.pt".
  [[nodiscard]] std::string stem() const;
  /// Null if no field is a rank.
  [[nodiscard]] const NameField* rank_field() const;

  /// Throws Error if the mesh lacks an axis whose coordinate is in the name.
  [[nodiscard]] std::string spell(const Mesh& mesh, int rank) const;
  /// By rank. Empty if two ranks would have one name.
  [[nodiscard]] std::vector<std::string> spell_all(const Mesh& mesh) const;
};

}  // namespace shardkit::rank_files
