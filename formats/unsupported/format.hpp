/// Formats that are recognised only so that they can be refused by name.
#pragma once

#include <memory>

#include "lib/format/format.hpp"

namespace shardkit::unsupported {

[[nodiscard]] std::unique_ptr<Format> make_paddle_format();
[[nodiscard]] std::unique_ptr<Format> make_orbax_format();
[[nodiscard]] std::unique_ptr<Format> make_gguf_format();
[[nodiscard]] std::unique_ptr<Format> make_tar_format();
[[nodiscard]] std::unique_ptr<Format> make_unpacked_zip_format();

}  // namespace shardkit::unsupported
