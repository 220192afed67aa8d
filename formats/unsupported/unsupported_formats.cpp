/// Formats that are recognised only so that they can be refused by name.

#include "formats/common/formats.hpp"
#include "formats/common/index_file.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::unsupported {
namespace {

class UnsupportedFormat : public Format {
 public:
  void read(StateDictBuilder& builder, const ReadRequest& /*request*/) const final {
    throw_cannot_run("{} is {}, which is not supported{}{}", printable(builder.origin().path),
                     traits().title, advice().empty() ? "" : "; ", advice());
  }

 private:
  /// What the user can do about it, if anything.
  [[nodiscard]] virtual std::string_view advice() const { return ""; }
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

class TarFormat final : public UnsupportedFormat {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "tar", .title = torch_save::kTarTitle, .is_supported = false};
  }

  /// A name alone tells nothing, since many files called .pth.tar are plain torch.save files.
  [[nodiscard]] Evidence recognize_file(const std::string& name,
                                        std::string_view head) const override {
    const bool is_gzipped_tar =
        head.starts_with("\x1f\x8b") &&
        (name.ends_with(".nemo") || name.ends_with(".tar.gz") || name.ends_with(".tgz"));
    return is_gzipped_tar || torch_save::is_tar(head) ? Evidence::content : Evidence::none;
  }

 private:
  [[nodiscard]] std::string_view advice() const override { return torch_save::kTarAdvice; }
};

/// Browsers and archive tools see that a torch.save file is a zip, and unpack it.
class UnpackedZipFormat final : public UnsupportedFormat {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "unpacked-torch",
            .title = "a torch.save file that was unpacked (data.pkl and its data folder)",
            .is_supported = false};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    if (!folder.has_file("data.pkl")) return Evidence::none;
    const bool has_other_member = folder.has_file("version") || folder.has_file("byteorder") ||
                                  folder.open("data/0") != nullptr;
    return has_other_member ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] Evidence recognize_file(const std::string& name,
                                        std::string_view /*head*/) const override {
    return name == "data.pkl" ? Evidence::guess : Evidence::none;
  }

 private:
  [[nodiscard]] std::string_view advice() const override {
    return "use the original file, or zip the folder again with `zip -r0 model.pt FOLDER`";
  }
};

}  // namespace

std::unique_ptr<Format> make_paddle_format() { return std::make_unique<PaddleFormat>(); }
std::unique_ptr<Format> make_orbax_format() { return std::make_unique<OrbaxFormat>(); }
std::unique_ptr<Format> make_gguf_format() { return std::make_unique<GgufFormat>(); }
std::unique_ptr<Format> make_tar_format() { return std::make_unique<TarFormat>(); }
std::unique_ptr<Format> make_unpacked_zip_format() { return std::make_unique<UnpackedZipFormat>(); }

}  // namespace shardkit::unsupported
