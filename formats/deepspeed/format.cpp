#include "formats/deepspeed/format.hpp"

#include "formats/common/index_file.hpp"
#include "formats/deepspeed/reader.hpp"

namespace shardkit::deepspeed {
namespace {

class DeepSpeedFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "deepspeed", .title = "DeepSpeed ZeRO", .is_locked_to_ranks = true};
  }

  /// The files of a model-parallel job cannot be joined, so each is a part of its step.
  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    if (has_file_where(folder, shows_model_parallelism)) return Evidence::none;
    return has_file_where(folder, is_optimizer_file) ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return is_optimizer_file(name) ? FileRole::member : FileRole::unknown;
  }

  void read(CheckpointBuilder& builder, const ReadRequest& /*request*/) const override {
    read_folder(builder);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<DeepSpeedFormat>(); }

}  // namespace shardkit::deepspeed
