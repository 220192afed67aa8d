#include "lib/format/registry.hpp"

#include <array>

#include "formats/common/formats.hpp"

namespace shardkit {

Registry built_in_registry() {
  // Where two formats have equal evidence, the earlier row wins. So a training checkpoint wins over
  // the exported weights in its folder.
  constexpr std::array kRows = {
      dcp::make_format,
      unsupported::make_paddle_format,
      unsupported::make_orbax_format,
      unsupported::make_gguf_format,
      rank_files::make_format,
      deepspeed::make_format,
      deepspeed::make_universal_format,
      safetensors::make_format,
      hugging_face::make_format,
      torch_save::make_format,
      plan_file::make_format,
      unsupported::make_tar_format,
      unsupported::make_unpacked_zip_format,
  };
  Registry built_in{.models = models::make_models()};
  for (const auto make_format : kRows) built_in.formats.push_back(make_format());
  for (const auto make_joiner :
       {deepspeed::make_joiner, models::make_megatron_joiner, nanotron::make_joiner}) {
    built_in.joiners.push_back(make_joiner());
  }
  return built_in;
}

}  // namespace shardkit
