#pragma once

#include "lib/io/s3/settings.hpp"
#include "lib/io/sink.hpp"

namespace shardkit {

/// Every file is a multipart upload, however small, so that none can be seen before the commit.
/// `runtime` must outlive the sink.
[[nodiscard]] std::unique_ptr<RemoteSink> make_s3_sink(S3Settings settings, const std::string& url,
                                                       const Runtime& runtime);

}  // namespace shardkit
