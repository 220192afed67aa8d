#pragma once

#include <string>
#include <vector>

#include "lib/io/s3/client.hpp"

namespace shardkit {

struct ObjectVersion {
  int64_t size = 0;
  std::string etag;
  /// The run of shardkit that uploaded it, if any did. A listing does not tell.
  std::string run;
};

/// The header under which an object keeps ObjectVersion::run.
inline constexpr const char* kRunHeader = "x-amz-meta-shardkit-run";

/// What lies beneath a prefix, by names that are relative to it.
struct S3Listing {
  std::vector<std::pair<std::string, ObjectVersion>> objects;
  std::vector<std::string> folders;
};

/// The objects and folders directly beneath `folder`.
[[nodiscard]] S3Listing list_folder(const S3Client& client, const S3Path& folder);

/// The names of the objects at any depth, of which it may stop asking for more at `enough`. The
/// empty objects that consoles make for folders do not count.
[[nodiscard]] std::vector<std::string> list_objects(const S3Client& client, const S3Path& folder,
                                                    size_t enough);

[[nodiscard]] std::optional<ObjectVersion> look_at_object(const S3Client& client,
                                                          const S3Path& path,
                                                          Duty duty = Duty::stops_at_once);

}  // namespace shardkit
