#include "formats/common/formats.hpp"
#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/hugging_face.hpp"
#include "formats/safetensors/safetensors.hpp"

namespace shardkit::hugging_face {
namespace {

/// Only an output is reported as "hf". A folder that is read is reported under the format of its
/// weights, safetensors or torch.
class HuggingFaceFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {
        .name = kFormatName,
        .title = "Hugging Face folders",
        .description =
            "hf is a Hugging Face folder with the step's own config and tokenizer, and the "
            "weights under the names that this config loads; --model supplies what the step "
            "lacks. A LoRA job's state becomes an adapter for PEFT or, with --model, the merged "
            "model.",
        .writes = WriteTraits{.limits_file_size = true, .is_a_model = true}};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    return holds_weights(folder) ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return is_index_name(name) ? FileRole::index : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    const bool names_an_index = !request.file.empty();
    read_weights(
        builder,
        names_an_index ? std::vector{request.file} : choose_weights(builder.origin().folder),
        request.threads);
  }

  [[nodiscard]] bool owns_file(const std::string& name) const override {
    const std::optional<WeightsName> parsed = parse_weights_name(name);
    if (!parsed || !parsed->is_safetensors || !parsed->variant.empty()) return false;
    return parsed->kind != WeightsFileKind::whole || library_of(parsed->stem) != Library::unknown;
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override { return plan_folder(job); }

  [[nodiscard]] bool can_write_in_place(const StateDict& part) const override {
    const Origin& origin = part.origin();
    return origin.format == safetensors::kFormatName && !origin.index_files.empty() &&
           is_index_name(origin.index_files[0]);
  }

  [[nodiscard]] CopyPlan plan_in_place(const WriteJob& job) const override {
    return plan_shards(job, job.state_dict().origin().index_files[0]);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<HuggingFaceFormat>(); }

}  // namespace shardkit::hugging_face
