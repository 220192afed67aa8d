#include "formats/deepspeed/writer.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/own_values.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::get_item;
using pickle::Kind;
using pickle::Value;

/// Only the top-level objects of the model file can be set. The optimizer's values are spread over
/// its files, in a form that depends on the ranks.
bool is_settable(const Entry& entry) { return !entry.is_tensor && entry.unpack_path().size() == 1; }

/// Gives each top-level item of the file the value that --set gave its entry, if it gave any.
/// The optimizer files repeat some of these, such as ds_config.
void apply_new_values(torch_save::Archive& archive, const Edits& edits) {
  for (const auto& [key, json] : edits.new_values) {
    if (Value* item = pickle::find_item(archive.root(), key)) {
      *item = pickle::value_from_json(*item, json, archive.document());
    }
  }
}

void copy_boxes(const Entry& from, Entry& to, int world_size) {
  for (size_t i = 0; i < from.chunks().size(); ++i) {
    to.add_chunk(from.boxes()[i], {.rank = from.chunks()[i].rank % world_size});
  }
}

void require_rewritable(const StateDict& source, const Edits& edits, const SavedJob& saved) {
  if (!saved.why_not_reshardable.empty()) throw_cannot_run("{}", saved.why_not_reshardable);
  const bool is_renamed = std::ranges::any_of(
      source.entries(), [](const Entry& entry) { return entry.key != entry.stored_key(); });
  if (is_renamed || !edits.originals.empty() || source.entries().size() != saved.entry_count) {
    throw_cannot_run(
        "DeepSpeed loads it only whole, so no key may be left out or renamed, and none added");
  }
  if (edits.new_values.contains("dp_world_size")) {
    throw_cannot_run("its dp_world_size follows from the layout, so --set cannot change it");
  }
  for (const Entry& entry : source.entries()) {
    if (edits.new_value_of(entry) != nullptr && !is_settable(entry)) {
      throw_cannot_run("--set reaches only its top-level objects, not {}", quote(entry.key));
    }
  }
}

class ZeroWriter {
 public:
  /// Throws Error if the source cannot be partitioned anew.
  explicit ZeroWriter(const WriteJob& job)
      : job_(job),
        source_(job.state_dict()),
        saved_(dynamic_cast<const SavedJob&>(*source_.origin().extras)),
        world_size_(job.layout.world_size) {
    require_rewritable(source_, job_.edits, saved_);
    partition_anew();
  }

  [[nodiscard]] SavePlan plan_boxes() const {
    SavePlan plan{.world_size = world_size_};
    for (const EntryInfo& entry : source_.entries()) plan.entries.emplace_back(entry);
    for (int rank = 0; rank < world_size_; ++rank) add_boxes_of_rank(plan, rank);
    for (const auto& [tied, original] : saved_.tied_keys) {
      copy_boxes(planned_entry(plan, original), planned_entry(plan, tied), world_size_);
    }
    // All that is not partitioned stays whole in the files of one rank.
    for (Entry& entry : plan.entries) {
      if (entry.chunks().empty()) copy_boxes(source_.entry(entry.key), entry, world_size_);
    }
    return plan;
  }

  [[nodiscard]] CopyPlan plan_files() const {
    CopyPlan plan;
    torch_save::ArchiveSet archives(plan);
    // Unless it has frozen parameters, a model file after the first depends only on its old rank.
    std::map<int, uint32_t> model_files;
    for (int rank = 0; rank < world_size_; ++rank) {
      job_.source.runtime().check_cancelled();
      const int old_rank = rank % saved_.world_size;
      rewrite(archives, saved_.optimizer_file(old_rank), saved_.optimizer_file(rank), rank,
              [&](const EditedFile& file) {
                if (saved_.is_stage_3()) {
                  edit_optimizer_file(file, sub_groups_);
                } else {
                  edit_optimizer_file(file, packed_);
                }
              });
      if (rank > 0 && !saved_.is_stage_3()) continue;
      if (const auto same = model_files.find(old_rank); same != model_files.end()) {
        archives.repeat_file(saved_.model_file(rank), same->second);
        continue;
      }
      const uint32_t number =
          rewrite(archives, saved_.model_file(old_rank), saved_.model_file(rank), rank,
                  [&](const EditedFile& file) { edit_model_file(file); });
      if (rank > 0 && saved_.frozen.empty()) model_files[old_rank] = number;
    }
    archives.finish();
    if (world_size_ == saved_.world_size) return plan;
    warn_of_new_size();
    job_.key_actions.add(FileAction::Kind::rewrite, "they describe the layout, and follow it",
                         keys_where(source_, [](const Entry& entry) {
                           return entry.key == "dp_world_size" || entry.key == "optim.param_groups";
                         }));
    return plan;
  }

 private:
  [[nodiscard]] torch_save::Archive open(const std::string& name) const {
    return torch_save::Archive(source_.origin().folder.open_existing(name));
  }

  [[nodiscard]] Entry& planned_entry(SavePlan& plan, const std::string& key) const {
    return plan.entries[source_.position_of(source_.entry(key))];
  }

  void add_boxes_of_rank(SavePlan& plan, int rank) const {
    const auto add = [&](const Param& param, std::vector<std::string> states, int64_t begin,
                         int64_t length) {
      states.emplace_back();  // The weights are cut as their states are.
      for (const Box& box : boxes_of_flat_range(param.shape, begin, begin + length)) {
        for (const std::string& state : states) {
          planned_entry(plan, join_path(path_of(param.name, state))).add_chunk(box, {.rank = rank});
        }
      }
    };
    if (!saved_.is_stage_3()) {
      for (size_t group = 0; group < packed_.size(); ++group) {
        for (const PackedGroup::Fragment& fragment : packed_[group].contents(rank)) {
          if (fragment.param == nullptr) continue;
          add(*fragment.param, saved_.groups[group].states, fragment.begin, fragment.length);
        }
      }
      return;
    }
    const auto add_share = [&](const Param& param, const std::vector<std::string>& states) {
      const Share share = stage_3_share(param.size(), world_size_, rank);
      add(param, states, share.begin, share.length);
    };
    for (const SubGroup& group : sub_groups_) {
      for (const Param* param : group.params) {
        add_share(*param, saved_.groups[group.ancestor].states);
      }
    }
    for (const Param& param : saved_.frozen) add_share(param, /*states=*/{});
  }

  void partition_anew() {
    torch_save::Archive first = open(saved_.optimizer_file(/*rank=*/0));
    const Settings stored = read_settings(item_or_none(first.root(), "ds_config"));
    apply_new_values(first, job_.edits);
    settings_ = read_settings(item_or_none(first.root(), "ds_config"));
    if (settings_.packing.round_robin != stored.packing.round_robin ||
        settings_.packing.aligned != stored.packing.aligned ||
        settings_.sub_group_size != stored.sub_group_size) {
      throw_cannot_run("--set cannot change the settings in ds_config that decide the layout");
    }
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

  /// An old rank's file is the template of the new one, so that all that is not cut comes along.
  /// Returns the new file's number in the plan.
  uint32_t rewrite(torch_save::ArchiveSet& archives, const std::string& old_name, std::string name,
                   int rank, const std::function<void(const EditedFile&)>& edit) const {
    torch_save::Archive archive = open(old_name);
    apply_new_values(archive, job_.edits);
    edit({source_, saved_, archives, archive, world_size_, rank});
    archives.adopt_file(archive, source_, old_name);
    return archives.end_file(std::move(name), archive.root());
  }

  void edit_model_file(const EditedFile& file) const {
    pickle::Document& document = file.archive.document();
    const Value root = file.archive.root();
    replace_item(root, "dp_world_size", pickle::integer(world_size_));

    std::map<std::string_view, Value> shapes;
    for (const Value& group : get_item(root, "param_shapes").sequence()) {
      for_each_item(group, [&](Value name, Value shape) { shapes[name.text()] = shape; });
    }
    pickle::Values groups;
    for (const std::vector<const Param*>& params : stored_params_) {
      pickle::Values items;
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
    pickle::Values fragments;
    for (const Param& param : saved_.frozen) {
      fragments.push_back(document.text(param.name));
      fragments.push_back(
          file.stage_3_partition(old[param.name], std::array{&param}, /*state=*/""));
    }
    if (!fragments.empty()) {
      replace_item(root, "frozen_param_fragments", ordered_dict(document, std::move(fragments)));
    }
  }

  /// Under stage 3 each rank saves its own buffers and client state.
  [[nodiscard]] OwnValues own_values_of(int rank) const {
    torch_save::Archive archive = open(saved_.model_file(rank));
    OwnValues values;
    for_each_item(item_or_none(archive.root(), "module"), [&](Value name, Value value) {
      const std::string key = join_path(path_of(std::string(name.text())));
      const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(value);
      if (tensor && volume(tensor->shape) == 0) return;
      torch_save::list_own_values(archive, key, value, values);
      if (tensor) values[key].form = OwnValue::Form::buffer;
    });
    for_each_item(archive.root(), [&](Value name, Value value) {
      if (!is_training_state(name)) return;
      const std::string key(name.text());
      if (!job_.edits.new_values.contains(key)) {
        torch_save::list_own_values(archive, key, value, values);
      }
    });
    return values;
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
    report_rank_differences(
        compare_ranks(saved_.world_size, "", [&](int rank) { return own_values_of(rank); }),
        fmt::format("rank R gets the buffers and the client state of old rank R mod {}",
                    saved_.world_size),
        job_.warnings);
  }

  const WriteJob& job_;
  const StateDict& source_;
  const SavedJob& saved_;
  int world_size_;
  Settings settings_;
  std::vector<PackedGroup> packed_;
  std::vector<SubGroup> sub_groups_;
  std::vector<std::vector<const Param*>> stored_params_;  ///< By flat group of the output.
};

/// Returns what `plan` makes with a writer, and says of any refusal that it is about ZeRO.
template <class Plan>
auto with_writer(const WriteJob& job, const Plan& plan) {
  try {
    return std::invoke(plan, ZeroWriter(job));
  } catch (const IoError&) {
    throw;
  } catch (const Error& reason) {
    // The reader has passed these files, so even a Fault is about a field that only a rewrite
    // needs.
    throw_cannot_run("{} cannot stay ZeRO: {}; `shardkit convert --to dcp` can write it",
                     printable(job.state_dict().path()), reason.what());
  }
}

}  // namespace

SavePlan plan_zero_boxes(const WriteJob& job) { return with_writer(job, &ZeroWriter::plan_boxes); }

CopyPlan plan_zero(const WriteJob& job) { return with_writer(job, &ZeroWriter::plan_files); }

}  // namespace shardkit::deepspeed
