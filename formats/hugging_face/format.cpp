#include "formats/hugging_face/format.hpp"

#include "formats/hugging_face/names.hpp"
#include "formats/hugging_face/reader.hpp"
#include "formats/hugging_face/writer.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::hugging_face {
namespace {

/// A folder that is read goes by the format of its weights, safetensors or torch.
class HuggingFaceFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "hf",
            .title = "Hugging Face folders",
            .description =
                "hf is a Hugging Face folder of safetensors files, with the source's config and "
                "tokenizer files.",
            .writes = WriteTraits{.limits_file_size = true}};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    return choose_weights(folder) ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    const bool is_index =
        name.ends_with(".safetensors.index.json") || name.ends_with(".bin.index.json");
    return is_index ? FileRole::index : FileRole::unknown;
  }

  void read(CheckpointBuilder& builder, const ReadRequest& request) const override {
    const bool names_an_index = !request.file.empty();
    read_weights(builder, names_an_index ? WeightsChoice{Weights::indexed, request.file}
                                         : choose_weights(builder.origin().folder).value());
  }

  [[nodiscard]] bool owns_file(const std::string& name) const override {
    return name == "model.safetensors" || name == kIndexName ||
           !match_numbers("model-#-of-#.safetensors", name).empty() ||
           !match_numbers("shard-#-model-#-of-#.safetensors", name).empty();
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override { return plan_folder(job); }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<HuggingFaceFormat>(); }

}  // namespace shardkit::hugging_face
