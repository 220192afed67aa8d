#pragma once

#include <atomic>

#include "lib/io/s3/settings.hpp"
#include "lib/io/store.hpp"

namespace shardkit {

/// A store of the objects under s3://bucket/key, with slashes for folders. `cancel` may be null.
[[nodiscard]] std::shared_ptr<const Store> make_s3_store(S3Settings settings,
                                                         const std::atomic<bool>* cancel);

}  // namespace shardkit
