#include "formats/common/formats.hpp"
#include "formats/common/index_file.hpp"
#include "formats/deepspeed/portable_form.hpp"
#include "formats/deepspeed/reader.hpp"
#include "formats/deepspeed/writer.hpp"

namespace shardkit::deepspeed {
namespace {

class DeepSpeedFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {
        .name = "deepspeed",
        .title = "DeepSpeed ZeRO",
        .is_locked_to_ranks = true,
        .writes = WriteTraits{
            .sharding = Sharding::as_saved, .holds_objects = true, .holds_weights_twice = true}};
  }

  /// The files of a model-parallel job cannot be joined, so each is a part of its step.
  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    return has_file_where(folder, is_optimizer_file) && find_sequence_ranks(folder)
               ? Evidence::name
               : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return is_optimizer_file(name) ? FileRole::member : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    read_folder(builder, request.threads);
  }

  [[nodiscard]] std::optional<PortableForm> portable_form(const StateDict& stored) const override {
    return make_portable_form(stored);
  }

  [[nodiscard]] bool owns_file(const std::string& name) const override {
    return is_optimizer_file(name) || is_model_file(name);
  }

  void check_options(const WriteOptions& options) const override {
    const LayoutOptions& layout = options.layout;
    if (layout.shard_dim || layout.shard_largest_dim || !layout.layout_file.empty() ||
        !layout.plan_file.empty()) {
      throw_cannot_run("ZeRO has one layout for each size, so it takes --world-size or --like");
    }
    if (options.dtype) throw_cannot_run("a ZeRO job loads only its own dtypes, so drop --dtype");
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    return blame_changed_files(job.state_dict().origin().folder.store(),
                               [&] { return plan_zero(job); });
  }

  [[nodiscard]] SavePlan plan_boxes(const WriteJob& job) const override {
    return blame_changed_files(job.state_dict().origin().folder.store(),
                               [&] { return plan_zero_boxes(job); });
  }
};

class UniversalFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "deepspeed-universal", .title = "DeepSpeed's universal format"};
  }

  /// The model files are copies of the job's, and those of a model-parallel job cannot be joined.
  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    return is_universal_folder(folder) && !has_file_where(folder, shows_model_parallelism)
               ? Evidence::name
               : Evidence::none;
  }

  void read(StateDictBuilder& builder, const ReadRequest& /*request*/) const override {
    read_universal(builder);
  }

  [[nodiscard]] std::optional<PortableForm> portable_form(const StateDict& stored) const override {
    return make_portable_form(stored);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<DeepSpeedFormat>(); }

std::unique_ptr<Format> make_universal_format() { return std::make_unique<UniversalFormat>(); }

}  // namespace shardkit::deepspeed
