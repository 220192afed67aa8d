#include <algorithm>
#include <array>

#include "formats/common/formats.hpp"
#include "formats/common/garbled_names.hpp"
#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/records.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::torch_save {
namespace {

/// Raw data is called .bin too, and any pickle .pkl, but frameworks give some such names only to
/// what torch.save wrote.
bool is_named_by_a_trainer(const std::string& path) {
  return frameworks().says(Named::torch_save, path) != nullptr;
}

bool may_be_raw_data(const std::string& name) {
  return name.ends_with(".bin") && !is_named_by_a_trainer(name);
}

class TorchSaveFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = kFormatName,
            .title = "torch.save files",
            .description = "torch is one torch.save file with the nesting restored.",
            .writes = WriteTraits{.holds_objects = true, .holds_attributes = true}};
  }

  [[nodiscard]] Evidence recognize_file(const std::string& name,
                                        std::string_view head) const override {
    const bool has_magic_length = head.size() >= zip::kMagic.size();
    if (head.starts_with(zip::kMagic) || (has_magic_length && is_pre_zip(head))) {
      return Evidence::content;
    }
    const bool has_flipped_magic =
        differs_in_one_bit(head.substr(0, zip::kMagic.size()), zip::kMagic);
    if (has_flipped_magic && head.find("/data.pkl") != std::string_view::npos) {
      return Evidence::content;
    }
    // Other programs use these suffixes too, so the name counts only where the content is plainly
    // broken.
    const bool is_broken =
        !has_magic_length || has_flipped_magic || !describe_impostor(head).empty();
    const bool is_named_so = role_of(name) == FileRole::whole || is_named_by_a_trainer(name);
    if (!is_broken || !is_named_so) return Evidence::none;
    // Raw data may well start with zeros, or be only a few bytes.
    const bool fits_raw_data =
        head.starts_with('\0') || (!has_magic_length && !zip::kMagic.starts_with(head));
    return may_be_raw_data(name) && fits_raw_data ? Evidence::guess : Evidence::name;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    const auto ends_so = [&](const char* suffix) { return name.ends_with(suffix); };
    return std::ranges::any_of(std::array{".pt", ".pth", ".bin", ".ckpt"}, ends_so)
               ? FileRole::whole
               : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    const IndexFile file{.name = request.file};
    read_files(builder, {&file, 1});
  }

  void check_refused_file(const std::shared_ptr<const Readable>& file,
                          const Runtime& runtime) const override {
    check_container(file, runtime);
  }

  [[nodiscard]] bool starts_like_output(std::string_view head) const override {
    return head.starts_with(zip::kMagic) && head.find("data.pkl") != std::string_view::npos;
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    return plan_torch_file(job);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<TorchSaveFormat>(); }

}  // namespace shardkit::torch_save
