/// The library's names for the rows of the table of finding codes. codes.cpp is that one table,
/// with each code's severity, level and next step.
#pragma once

#include <cstdint>
#include <string>

#include "shardkit/error.hpp"

namespace shardkit {

enum class Code : std::uint8_t {
  missing_metadata,
  bad_metadata,
  limit,
  rank_mismatch,
  out_of_bounds,
  overlap,
  gap,
  missing_storage,
  unsafe_path,
  missing_file,
  truncated_file,
  unknown_transform,
  bad_record,
  record_mismatch,
  checksum,
  replica_mismatch,
  mixed_saves,
  shape_conflict,
  misfit,
  non_finite,
  missing_key,
  size_mismatch,
  group_mismatch,
  parallelism_mismatch,
  missing_part,
  unmatched,
  newer_version,
  suspect_callable,
  unverified,
  not_portable,
  rank_hole,
  no_data,
  unread,
  megatron_optimizer,
  unreadable,
  missing_state,
  uneven_steps,
  unlike_master,
  zeros,
  no_checksum,
  unchecked,
  dtype_change,
  per_rank_state,
  batch_size,
  format_changed,
  mesh_lost,
  group_names,
  uneven_split,
  scattered_shard,
  uncut,
  flat_params,
  dropped,
  no_config,
  own_config,
  optimizer_in_export,
  underflow,
  backup,
  averaged_optimizer,
  lost_state,
  data_position,
  stale_names,
  unmapped_optimizer,
  text_keys,
  overflow,
  narrowed_state,
  unaveraged,
  keyless,
  unwrapped,
  unused_flag,
  unplaced,
  unmerged_adapter,
  lacks_keys,
  guessed_groups,
  outside_link,
  unmapped_setting,
  unproven_state,
  drifted_copies,
  unknown_setting,
};

/// Returns `details` with the code's name and severity.
[[nodiscard]] Finding make_finding(Code code, Finding details);

/// Raises a finding that is a warning elsewhere, where it proves damage.
[[nodiscard]] inline Finding as_damage(Finding finding) {
  finding.severity = Severity::error;
  return finding;
}

/// Whether the finding is an error that no checkpoint which loads can have.
[[nodiscard]] bool proves_damage(const Finding& finding);

/// Lowers a finding that is an error elsewhere, where it proves no damage.
[[nodiscard]] inline Finding as_warning(Finding finding) {
  finding.severity = Severity::warning;
  return finding;
}

/// Lowers a finding that is a warning elsewhere, where it is merely true.
[[nodiscard]] inline Finding as_note(Finding finding) {
  finding.severity = Severity::note;
  return finding;
}

[[nodiscard]] bool has_code(const Finding& finding, Code code);

}  // namespace shardkit
