/// The entry points of the format folders, which formats/registry.cpp puts into its table.
#pragma once

#include <memory>

#include "lib/format/format.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {

namespace dcp {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace deepspeed {
[[nodiscard]] std::unique_ptr<Format> make_format();
[[nodiscard]] std::unique_ptr<Format> make_universal_format();
[[nodiscard]] std::unique_ptr<Joiner> make_joiner();
}  // namespace deepspeed
namespace hugging_face {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace nanotron {
[[nodiscard]] std::unique_ptr<Joiner> make_joiner();
}
namespace plan_file {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace rank_files {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace safetensors {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace torch_save {
[[nodiscard]] std::unique_ptr<Format> make_format();
}
namespace unsupported {
[[nodiscard]] std::unique_ptr<Format> make_paddle_format();
[[nodiscard]] std::unique_ptr<Format> make_orbax_format();
[[nodiscard]] std::unique_ptr<Format> make_gguf_format();
[[nodiscard]] std::unique_ptr<Format> make_tar_format();
[[nodiscard]] std::unique_ptr<Format> make_unpacked_zip_format();
}  // namespace unsupported
namespace models {
[[nodiscard]] std::unique_ptr<Models> make_models();
[[nodiscard]] std::unique_ptr<Joiner> make_megatron_joiner();
}  // namespace models

}  // namespace shardkit
