/// AWS Signature Version 4, and the checksums of a body.
///
/// libcurl can sign too, but what it signs of a path, a query and a streamed body differs among the
/// versions that clusters have, and from 8.14 on it will not sign a path that is sent as it is.
#pragma once

#include <ctime>
#include <map>
#include <string>

#include "lib/io/s3/http.hpp"
#include "lib/io/s3/settings.hpp"

namespace shardkit {

using Query = std::map<std::string, std::string>;

/// The query string, encoded and sorted as a signature needs it.
[[nodiscard]] std::string query_text(const Query& query);

/// Adds the headers that sign `request` for S3. Its URL is encoded, with a query from query_text().
/// A body is not signed, but the checksum among the headers is.
void sign(HttpRequest& request, const Credentials& credentials, const std::string& region,
          std::time_t now);

/// These return the checksum in base64, as its header has it.
[[nodiscard]] std::string crc32_checksum(const Readable& body);
[[nodiscard]] std::string md5_checksum(const Readable& body);

}  // namespace shardkit
