#pragma once

#include "lib/base/posix.hpp"
#include "lib/io/store.hpp"

namespace shardkit {

/// The local file system. `posix` must outlive the store and its files.
[[nodiscard]] std::shared_ptr<const Store> make_local_store(const Posix& posix);

}  // namespace shardkit
