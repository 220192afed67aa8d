/// Digests of what a tensor's row-major bytes do not show. Users save them, so the way in which
/// each is computed must never change.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/read/record_reader.hpp"

namespace shardkit {

// The names of the digests in EntryDetails::further_sha256.
constexpr const char* kScalesDigest = "scales";
constexpr const char* kRecordsDigest = "records";
constexpr const char* kReplicasDigest = "replicas";

/// The scale of each chunk of a quantized tensor, without repeats. Requires read_storage_layouts().
[[nodiscard]] std::vector<Quantization> scales_of(const Entry& entry, RecordReader& reader);

[[nodiscard]] std::string digest_of_scales(std::span<const Quantization> scales);

/// The digest of an object's value, or of a foreign tensor's boxes and the value in each. Throws
/// DamagedError.
[[nodiscard]] std::string digest_of_records(const Entry& entry, RecordReader& reader);

/// For each entry: nothing if every replica equals the chunk that it copies, and else a digest of
/// what each rank holds. A computed entry answers for the replicas of its inputs. It ends the
/// source's pass, and reads in one of its own. Throws DamagedError.
[[nodiscard]] std::vector<std::optional<std::string>> digest_unequal_replicas(Source& source);

/// What to say of an entry for which digest_unequal_replicas() gave two results.
[[nodiscard]] std::string describe_unequal_replicas(bool in_a, bool in_b);

}  // namespace shardkit
