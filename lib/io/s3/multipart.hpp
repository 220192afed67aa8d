/// The requests of S3's multipart uploads. Each throws Error if it fails.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "lib/io/s3/client.hpp"

namespace shardkit {

struct SentPart {
  int64_t number = 0;  ///< Counts from 0.
  int64_t bytes = 0;
  std::string etag;
  std::string checksum;
};

inline auto wire_fields(SentPart& part) {
  return std::tie(part.number, part.bytes, part.etag, part.checksum);
}

struct Upload {
  S3Path path;
  /// The object is marked with this id, which tells it from any other of that name.
  std::string writer_id;
  /// The id of the upload, which is empty until the server has sent it.
  std::string id;
  /// There may be uploads to the path whose ids never arrived.
  bool may_have_twins = false;
  /// A request to complete the upload has been sent, so the object may exist.
  bool may_be_complete = false;
  /// Unless this is set, completing fails if there is an object already.
  bool replaces = false;
  std::vector<SentPart> parts;
};

void begin_upload(const S3Client& client, Upload& upload);

[[nodiscard]] SentPart send_part(const S3Client& client, const Upload& upload, int64_t number,
                                 const Readable& bytes);

void complete_upload(const S3Client& client, Upload& upload);

void abort_upload(const S3Client& client, const S3Path& path, const std::string& id, Duty duty);

/// Aborts every upload to `path` but the one with the id `kept`. It does nothing if the credentials
/// do not allow listing them, since they harm no output.
void abort_other_uploads(const S3Client& client, const S3Path& path, const std::string& kept,
                         Duty duty);

}  // namespace shardkit
