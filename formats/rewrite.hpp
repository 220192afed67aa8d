/// Writing a checkpoint anew. `reshard` and `convert` are this one job with different writers.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "lib/io/output_files.hpp"
#include "lib/model/checkpoint.hpp"
#include "shardkit/plan.hpp"

namespace shardkit {

enum class TargetFormat : std::uint8_t { dcp, rank_files, safetensors, hugging_face, torch };

/// What `reshard` writes for this source.
[[nodiscard]] TargetFormat reshard_format(const Checkpoint& source);

[[nodiscard]] std::string_view to_string(TargetFormat format);

struct RewriteOptions {
  TargetFormat format = TargetFormat::dcp;
  LayoutOptions layout;
  std::optional<int> zstd_level;
  std::optional<DType> dtype;
  int64_t max_shard_bytes = 5'000'000'000;
  /// With this --flat-params file, flat parameters stay flat and are padded for the new world size.
  std::string repad_with;
  bool dry_run = false;
  bool force = false;
  /// Told each warning as soon as it is known, which for most is before the copy starts.
  std::function<void(const Finding&)> warn = [](const Finding&) {};
};

struct RewriteReport {
  std::optional<int> world_size;
  int64_t tensors = 0;
  int64_t objects = 0;
  /// As planned: before any compression, and without a DCP index, whose size is not known yet.
  std::vector<OutputFile> files;
  int64_t written_bytes = 0;
};

/// Collective; the report is whole only on the leader. The target appears whole or not at all.
RewriteReport rewrite(const Checkpoint& source, const std::string& target,
                      const RewriteOptions& options, const Runtime& runtime);

}  // namespace shardkit
