/// How the name of a rank's file depends on that rank.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

[[nodiscard]] bool ends_with_any(std::string_view text,
                                 std::initializer_list<std::string_view> endings);

/// A number in a file name, with the text between it and the number before.
struct NameField {
  enum class Role : std::uint8_t { constant, rank, coordinate, world_size };

  std::string before;
  std::string digits;
  Role role = Role::constant;
  int64_t first = 0;  ///< The number that stands for rank 0, or for coordinate 0.
  std::string axis;   ///< The mesh axis, if the role is a coordinate.

  /// The digits as a number; negative if that is too large to count anything.
  [[nodiscard]] int64_t number() const;
  /// The letters before the digits, in lower case: "rank" in "model_rank_0".
  [[nodiscard]] std::string word() const;
  [[nodiscard]] bool follows_rank_word() const;
  [[nodiscard]] bool follows_step_word() const;
  [[nodiscard]] bool follows_world_size_word() const;
  /// The axis that the text before the digits names, in a mesh of several.
  [[nodiscard]] std::optional<size_t> named_axis(const Mesh& mesh) const;
};

struct NamePattern {
  std::vector<NameField> fields;
  std::string ending;

  /// Splits a name into constant fields. Padding with zeros is kept for whatever role a field gets.
  [[nodiscard]] static NamePattern of(std::string_view name);

  /// The name with `#` for each number.
  [[nodiscard]] std::string skeleton() const;
  /// What the files are called, their ranks aside: "model" for "model_rank0.pt".
  [[nodiscard]] std::string stem() const;
  /// Returns null if no field is a rank.
  [[nodiscard]] const NameField* rank_field() const;

  /// The name of a rank's file. Throws Error if the mesh lacks an axis that the name has.
  [[nodiscard]] std::string spell(const Mesh& mesh, int rank) const;
  /// The name of each rank's file; empty if two ranks would have the same.
  [[nodiscard]] std::vector<std::string> spell_all(const Mesh& mesh) const;
};

/// verl's files of this kind hold each rank's scheduler and random number generators.
constexpr std::string_view kVerlExtraState = "extra_state";
/// The values of every kind but kVerlExtraState become entries, under keys that start with the
/// kind.
constexpr std::array<std::string_view, 3> kVerlKinds = {"model", "optim", kVerlExtraState};
constexpr const char* kVerlConfigFile = "fsdp_config.json";

/// What a file name says as verl writes it: `model_world_size_4_rank_0.pt`.
struct VerlName {
  std::string_view kind;
  int world_size = 0;
};

[[nodiscard]] std::optional<VerlName> parse_verl_name(const std::string& name);

}  // namespace shardkit::rank_files
