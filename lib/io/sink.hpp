/// Sinks: where the files of an output go.
///
/// A local file takes writes at any offset, but an object store takes only whole upload parts. The
/// same CopyPlan serves both; lib/copy/upload_rounds.hpp tells how it is cut into upload parts.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "lib/io/output_files.hpp"

namespace shardkit {

struct UploadLimits {
  /// The size of all upload parts but a file's last, unless a file would then have too many.
  int64_t usual_bytes = 0;
  int64_t most_parts = 0;
};

/// Numbered files that take no writes at offsets, but whole upload parts in any order.
class UploadFiles {
 public:
  virtual ~UploadFiles() = default;

  [[nodiscard]] virtual UploadLimits limits() const = 0;

  /// Sends one upload part. Any thread of any member may do so. The parts count from 0, and an
  /// empty file gets none.
  virtual void put(uint32_t file, int64_t number, const Readable& bytes) = 0;

  /// Collective, once all parts are sent. Returns the size of all files, on the leader.
  virtual int64_t finish() = 0;
};

using SinkFiles = std::variant<std::unique_ptr<OutputFiles>, std::unique_ptr<UploadFiles>>;

/// The place that an output is written to. No reader takes its files for a checkpoint before they
/// are committed. A sink that is destroyed without a commit removes them.
class Sink {
 public:
  virtual ~Sink() = default;

  /// Collective. Makes `files` beneath `folder`, which is empty or a relative path and a slash.
  /// They will hold about `expected_bytes`, and must not outlive the sink.
  [[nodiscard]] virtual SinkFiles create(const std::string& folder,
                                         std::span<const OutputFile> files,
                                         int64_t expected_bytes) = 0;

  /// Collective, once all files are written. From then on they are the leader's to commit or
  /// remove.
  virtual void hand_over() {}
};

/// A prefix in an object store, or one object. Each call throws Error if it may not go on.
class RemoteSink : public Sink {
 public:
  /// Asks whether claim() could succeed, and changes nothing.
  virtual void require_free(std::span<const OutputFile> files) const = 0;

  /// Collective. Keeps other runs out, and clears what a dead one left. `files` are those of the
  /// whole output. Only an output of one file can replace anything.
  virtual void claim(std::span<const OutputFile> files, bool replaces) = 0;

  /// Publishes the output; only the leader calls it. The files of each group in `last` appear after
  /// all the files before them.
  virtual void commit(std::span<const std::vector<std::string>> last) = 0;
};

/// The object that lies under a prefix for as long as its output is unfinished.
inline constexpr std::string_view kLeaseName = ".shardkit-lease";

/// `runtime` must outlive the sink.
[[nodiscard]] std::unique_ptr<RemoteSink> remote_sink_for(const std::string& url,
                                                          const Runtime& runtime);

}  // namespace shardkit
