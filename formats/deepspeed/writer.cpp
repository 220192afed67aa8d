#include "formats/deepspeed/writer.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "formats/deepspeed/fields.hpp"
#include "formats/deepspeed/names.hpp"
#include "formats/deepspeed/optimizer_files.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/from_json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/read/side_files.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::get_item;
using pickle::Kind;
using pickle::Value;

/// Two ranks' values have the same digest if they are equal, wherever each file keeps its tensors.
std::string digest_of(torch_save::Archive& archive, Value value) {
  std::string crcs;
  pickle::for_each_persistent(value, archive.budget(), [&](Value id) {
    crcs += fmt::format("{:08x}", archive.storage(torch_save::parse_storage(id)).crc);
  });
  return crcs.empty() ? pickle::encode(value, archive.budget()) : crcs;
}

/// Only the top-level objects of the model file can be set. The optimizer's values are spread over
/// its files, in a form that depends on the ranks.
bool is_settable(const Entry& entry) { return !entry.is_tensor && entry.unpack_path().size() == 1; }

/// Gives the item `name` of a dict the value that --set gave the entry `key`, if it gave any.
void apply_new_value(const RankFile& file, const std::string& key, Value dict,
                     std::string_view name) {
  const Entry* entry = file.source.find(key);
  Value* item = pickle::find_item(dict, name);
  if (entry == nullptr || item == nullptr || entry->traits().new_value.empty()) return;
  *item = pickle::value_like(*item, entry->traits().new_value, file.archive.document());
}

class ZeroWriter {
 public:
  ZeroWriter(const WriteJob& job, const SavedJob& saved, CopyPlan& plan)
      : job_(job),
        source_(job.state_dict()),
        saved_(saved),
        world_size_(job.layout.world_size),
        archives_(plan) {}

  void write() {
    lay_out();
    for (int rank = 0; rank < world_size_; ++rank) {
      job_.source.runtime().check_cancelled();
      const int old_rank = rank % saved_.world_size;
      rewrite(optimizer_file_name(saved_.is_bf16, old_rank),
              optimizer_file_name(saved_.is_bf16, rank), rank, [&](const RankFile& file) {
                if (saved_.is_stage_3()) {
                  edit_optimizer_file(file, sub_groups_);
                } else {
                  edit_optimizer_file(file, packed_);
                }
              });
      if (rank > 0 && !saved_.is_stage_3()) continue;
      rewrite(model_file_name(saved_.is_stage_3(), old_rank),
              model_file_name(saved_.is_stage_3(), rank), rank,
              [&](const RankFile& file) { edit_model_file(file); });
    }
    archives_.finish();
    if (world_size_ != saved_.world_size) warn_of_new_size();
  }

 private:
  [[nodiscard]] torch_save::Archive open(const std::string& name) const {
    const std::shared_ptr<const Readable> content = source_.origin().folder.open(name);
    if (!content) throw_cannot_run("{} has vanished", quote(name));
    return torch_save::Archive(content);
  }

  void lay_out() {
    const torch_save::Archive first = open(optimizer_file_name(saved_.is_bf16, /*rank=*/0));
    settings_ = read_settings(item_or_none(first.root(), "ds_config"));
    if (saved_.is_stage_3()) {
      const Value inner =
          get_item(get_item(first.root(), "optimizer_state_dict"), "optimizer_state_dict");
      sub_groups_ =
          make_sub_groups(saved_, settings_, get_item(inner, "param_groups"), world_size_);
      for (const SubGroup& sub_group : sub_groups_) stored_params_.push_back(sub_group.params);
    } else {
      packed_ = repack(saved_, settings_, source_.origin().folder, world_size_);
      for (const PackedGroup& group : packed_) stored_params_.push_back(group.stored_params());
    }
  }

  /// An old rank's file is the pattern of the new one, so that all that is not cut comes along.
  void rewrite(const std::string& old_name, std::string name, int rank,
               const std::function<void(const RankFile&)>& edit) {
    torch_save::Archive archive = open(old_name);
    edit({source_, saved_, archives_, archive, world_size_, rank});
    archives_.adopt_file(archive, source_, old_name);
    archives_.end_file(std::move(name), archive.root());
  }

  void edit_model_file(const RankFile& file) const {
    pickle::Document& document = file.archive.document();
    const Value root = file.archive.root();
    for_each_item(root, [&](Value name, Value /*value*/) {
      if (name.is(Kind::text)) apply_new_value(file, std::string(name.text()), root, name.text());
    });
    replace_item(root, "dp_world_size", pickle::integer(world_size_));

    std::map<std::string_view, Value> shapes;
    for (const Value& group : get_item(root, "param_shapes").sequence()) {
      for_each_item(group, [&](Value name, Value shape) { shapes[name.text()] = shape; });
    }
    std::vector<Value> groups;
    for (const std::vector<const Param*>& params : stored_params_) {
      std::vector<Value> items;
      for (const Param* param : params) {
        if (!shapes.contains(param->name)) {
          throw_cannot_run("the param_shapes of some rank lack {}", quote(param->name));
        }
        items.insert(items.end(), {document.text(param->name), shapes[param->name]});
      }
      groups.push_back(ordered_dict(document, std::move(items)));
    }
    replace_item(root, "param_shapes", document.make(Kind::list, std::move(groups)));
    if (!saved_.is_stage_3()) return;

    // Only rank 0 lists the tied parameters.
    if (file.rank > 0) replace_item(root, "shared_params", document.make(Kind::dict));
    std::map<std::string_view, Value> old;
    for_each_item(item_or_none(root, "frozen_param_fragments"),
                  [&](Value name, Value fragment) { old[name.text()] = fragment; });
    std::vector<Value> fragments;
    for (const Param& param : saved_.frozen) {
      fragments.push_back(document.text(param.name));
      fragments.push_back(file.stage_3_pieces(old[param.name], std::array{&param}, /*state=*/""));
    }
    if (!fragments.empty()) {
      replace_item(root, "frozen_param_fragments", ordered_dict(document, std::move(fragments)));
    }
  }

  /// Under stage 3 each rank saves its own buffers and client state.
  [[nodiscard]] std::vector<std::string> values_that_differ_by_rank() const {
    std::map<std::string, std::string> of_first;
    std::set<std::string> differing;
    for (int rank = 0; rank < saved_.world_size; ++rank) {
      torch_save::Archive archive = open(model_file_name(/*is_stage_3=*/true, rank));
      const auto compare = [&](const std::string& key, Value value) {
        if (source_.find(key) == nullptr) return;
        const std::string digest = digest_of(archive, value);
        if (of_first.try_emplace(key, digest).first->second != digest) differing.insert(key);
      };
      for_each_item(archive.root(), [&](Value name, Value value) {
        if (name.is(Kind::text)) compare(std::string(name.text()), value);
      });
      for_each_item(item_or_none(archive.root(), "module"), [&](Value name, Value value) {
        compare(join_path(path_of(std::string(name.text()))), value);
      });
    }
    return {differing.begin(), differing.end()};
  }

  void warn_of_new_size() const {
    job_.warnings.add(
        make_finding(Code::batch_size,
                     {.message = describe_batch_sizes(settings_, saved_.world_size, world_size_)}));
    if (!saved_.is_stage_3()) return;
    if (!settings_.is_known) {
      job_.warnings.add(make_finding(
          Code::unread,
          {.message = "the job saved only the path of its ds_config, so sub_group_size is taken to "
                      "be the default; with another, DeepSpeed may refuse to load the output"}));
    }
    job_.warnings.warn_of_keys(
        Code::per_rank_state,
        fmt::format("these differ between ranks, and rank R gets those of old rank R mod {}",
                    saved_.world_size),
        values_that_differ_by_rank());
  }

  const WriteJob& job_;
  const StateDict& source_;
  const SavedJob& saved_;
  int world_size_;
  torch_save::ArchiveSet archives_;
  Settings settings_;
  std::vector<PackedGroup> packed_;
  std::vector<SubGroup> sub_groups_;
  std::vector<std::vector<const Param*>> stored_params_;  ///< By flat group of the output.
};

void require_rewritable(const StateDict& source, const SavedJob& saved) {
  if (!saved.obstacle.empty()) throw_cannot_run("{}", saved.obstacle);
  const bool is_renamed = std::ranges::any_of(
      source.entries(), [](const Entry& entry) { return entry.key != entry.stored_key(); });
  const bool has_copies = std::ranges::any_of(
      source.entries(), [](const Entry& entry) { return !entry.traits().copy_of.empty(); });
  if (is_renamed || has_copies || source.entries().size() != saved.entry_count) {
    throw_cannot_run(
        "DeepSpeed loads it only whole, so no key may be left out or renamed, and none added");
  }
  if (source.has_other_inputs()) {
    throw_cannot_run("its working copy of the weights is not averaged");
  }
  for (const Entry& entry : source.entries()) {
    if (!entry.traits().new_value.empty() && !is_settable(entry)) {
      throw_cannot_run("--set reaches only its top-level objects, not {}", quote(entry.key));
    }
  }
}

}  // namespace

CopyPlan plan_zero(const WriteJob& job) {
  const StateDict& source = job.state_dict();
  const auto& saved = dynamic_cast<const SavedJob&>(*source.origin().extras);
  CopyPlan plan;
  try {
    require_rewritable(source, saved);
    ZeroWriter(job, saved, plan).write();
  } catch (const Error& reason) {
    // The reader has passed these files, so even a Fault is about a field that only a rewrite
    // needs.
    job.source.runtime().check_cancelled();
    throw_cannot_run("{} cannot stay ZeRO: {}; without --keep-format it becomes DCP",
                     printable(source.path()), reason.what());
  }
  plan.add_side_files(list_side_files(source));
  return plan;
}

}  // namespace shardkit::deepspeed
