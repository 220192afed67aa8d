#include "formats/common/formats.hpp"
#include "formats/safetensors/safetensors.hpp"

namespace shardkit::safetensors {
namespace {

class SafetensorsFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = kFormatName,
            .title = "safetensors",
            .description = "safetensors is one file, and holds only tensors.",
            .writes = WriteTraits()};
  }

  [[nodiscard]] Evidence recognize_file(const std::string& name,
                                        std::string_view head) const override {
    if (starts_like_header(head)) return Evidence::content;
    return role_of(name) == FileRole::whole ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return name.ends_with(".safetensors") ? FileRole::whole : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    IndexFile file{.name = request.file};
    read_files(builder, {&file, 1}, request.threads);
  }

  [[nodiscard]] bool starts_like_output(std::string_view head) const override {
    return starts_like_header(head);
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    CopyPlan plan;
    add_file(plan, job, /*name=*/"", writable_tensors(job, Purpose::tensors),
             metadata_of(job.state_dict()));
    return plan;
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<SafetensorsFormat>(); }

}  // namespace shardkit::safetensors
