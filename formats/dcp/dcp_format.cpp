#include "formats/common/formats.hpp"
#include "formats/common/index_file.hpp"
#include "formats/dcp/dcp.hpp"
#include "formats/megatron/optimizer.hpp"

namespace shardkit::dcp {
namespace {

class DcpFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "dcp",
            .title = "DCP",
            .description = "dcp keeps the source's layout unless one is given.",
            .writes = WriteTraits{
                .sharding = Sharding::any_layout, .holds_objects = true, .can_compress = true}};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    return has_file_where(folder, is_own_file) ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return is_own_file(name) || name.ends_with(".distcp") ? FileRole::member : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    read_folder(builder, request.threads);
  }

  [[nodiscard]] std::optional<FittedOptimizer> fit_optimizer(
      const StateDict& stored, const OptimizerOptions& options) const override {
    return megatron::fit_optimizer(stored, options);
  }

  [[nodiscard]] std::optional<std::string> find_optimizer_misfit(
      const StateDict& stored, const StateDict& reference) const override {
    return megatron::find_optimizer_misfit(stored, reference);
  }

  [[nodiscard]] bool owns_file(const std::string& name) const override { return is_own_file(name); }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override { return plan_folder(job); }

  [[nodiscard]] int64_t chunk_bytes(DType dtype, Dims sizes) const override {
    return record_bytes(dtype, sizes);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<DcpFormat>(); }

}  // namespace shardkit::dcp
