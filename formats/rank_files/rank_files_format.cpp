#include "formats/common/formats.hpp"
#include "formats/common/index_file.hpp"
#include "formats/rank_files/discovery.hpp"
#include "formats/torch_save/own_values.hpp"

namespace shardkit::rank_files {
namespace {

class RankFilesFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "rank-files",
            .title = "rank files",
            .is_locked_to_ranks = true,
            .writes = WriteTraits{
                .sharding = Sharding::as_saved, .holds_objects = true, .takes_mesh = true}};
  }

  [[nodiscard]] Evidence recognize_folder(const Folder& folder) const override {
    const bool has_rank_file =
        has_file_where(folder, [&](const std::string& name) { return owns_file(name); });
    return has_rank_file || has_item_index(folder) ? Evidence::name : Evidence::none;
  }

  [[nodiscard]] bool recognize_contents(const Folder& folder) const override {
    return has_shards_of_ranks(folder);
  }

  [[nodiscard]] bool is_member_by_contents(const std::shared_ptr<const Store>& store,
                                           const std::string& path) const override {
    return is_one_of_rank_files(store, path);
  }

  /// A file of extra state adds no entries to the state dict, so a path to it means just that file.
  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    const std::optional<VerlName> parsed = parse_verl_name(name);
    return parsed && parsed->kind != kVerlExtraState ? FileRole::member : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    read_folder(builder, request.file, request.threads);
  }

  [[nodiscard]] std::optional<OwnValues> decode_own_values(
      const std::shared_ptr<const Readable>& file) const override {
    return torch_save::decode_own_values(file);
  }

  [[nodiscard]] bool owns_file(const std::string& name) const override {
    return parse_verl_name(name).has_value();
  }

  void check_options(const WriteOptions& options) const override {
    const LayoutOptions& layout = options.layout;
    if (layout.shard_dim || layout.shard_largest_dim || !layout.like.empty() ||
        !layout.plan_file.empty()) {
      throw_cannot_run(
          "rank files keep the placements of the job that saved them, so they take only "
          "--world-size, --mesh or --layout; `shardkit convert --to dcp` takes any layout");
    }
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    return blame_changed_files(job.state_dict().origin().folder.store(),
                               [&] { return plan_rank_files(job); });
  }

  [[nodiscard]] SavePlan plan_boxes(const WriteJob& job) const override {
    return blame_changed_files(job.state_dict().origin().folder.store(),
                               [&] { return plan_rank_boxes(job); });
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<RankFilesFormat>(); }

}  // namespace shardkit::rank_files
