/// Reading from S3, and writing to it.
#pragma once

#include <atomic>

#include "lib/io/s3/settings.hpp"
#include "lib/io/sink.hpp"
#include "lib/io/store.hpp"

namespace shardkit {

/// A store of the objects under s3://bucket/key, with slashes for folders.
[[nodiscard]] std::shared_ptr<const Store> make_s3_store(S3Settings settings,
                                                         const Resources& resources);

/// Every file is a multipart upload, however small, so that none can be seen before the commit.
/// `runtime` must outlive the sink.
[[nodiscard]] std::unique_ptr<RemoteSink> make_s3_sink(S3Settings settings, const std::string& url,
                                                       const Runtime& runtime);

}  // namespace shardkit
