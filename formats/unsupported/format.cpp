#include "formats/unsupported/format.hpp"

#include "formats/common/index_file.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::unsupported {
namespace {

class UnsupportedFormat : public Format {
 public:
  void read(CheckpointBuilder& builder, const ReadRequest& /*request*/) const final {
    throw_cannot_run("{} is {}, which is not supported", printable(builder.origin().path),
                     traits().title);
  }
};

class PaddleFormat final : public UnsupportedFormat {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "paddle", .title = "a PaddlePaddle checkpoint", .is_supported = false};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    const auto is_data_file = [](const std::string& name) {
      return !match_numbers("#_#.distcp", name).empty();
    };
    return has_file_where(folder, is_data_file) ? Evidence::name : Evidence::none;
  }
};

class OrbaxFormat final : public UnsupportedFormat {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "orbax", .title = "an Orbax checkpoint", .is_supported = false};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    const bool has_marker = folder.has_file("_CHECKPOINT_METADATA") ||
                            folder.has_file("_METADATA") || folder.has_file("manifest.ocdbt");
    return has_marker ? Evidence::name : Evidence::none;
  }
};

class GgufFormat final : public UnsupportedFormat {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "gguf", .title = "a GGUF model", .is_supported = false};
  }

  /// Only a guess, since a model folder often has a GGUF copy beside weights that can be read.
  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    const auto is_gguf = [](const std::string& name) { return name.ends_with(".gguf"); };
    return has_file_where(folder, is_gguf) ? Evidence::guess : Evidence::none;
  }

  [[nodiscard]] Evidence recognize_file(const std::string& /*name*/,
                                        std::string_view head) const override {
    return head.starts_with("GGUF") ? Evidence::content : Evidence::none;
  }
};

}  // namespace

std::unique_ptr<Format> make_paddle_format() { return std::make_unique<PaddleFormat>(); }
std::unique_ptr<Format> make_orbax_format() { return std::make_unique<OrbaxFormat>(); }
std::unique_ptr<Format> make_gguf_format() { return std::make_unique<GgufFormat>(); }

}  // namespace shardkit::unsupported
