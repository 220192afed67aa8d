#include "formats/deepspeed/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/base/crc.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::get_item;
using pickle::Kind;
using pickle::Value;
using torch_save::Importer;
using torch_save::PlainTensor;

/// A field that a later version adds may move every element, as param_alignment_paddings did.
void refuse_unknown_fields(Value state) {
  static const std::set<std::string_view> known = {"base_optimizer_state",
                                                   "base_optimizer_state_step",
                                                   "clip_grad",
                                                   "ds_version",
                                                   "dynamic_loss_scale",
                                                   "fp32_flat_groups",
                                                   "group_paddings",
                                                   "loss_scaler",
                                                   "optimizer_state_dict",
                                                   "overflow",
                                                   "param_alignment_paddings",
                                                   "param_slice_mappings",
                                                   "partition_count",
                                                   "single_partition_of_fp32_groups",
                                                   "universal_checkpoint_info",
                                                   "zero_stage"};
  for_each_item(state, [&](Value name, Value value) {
    if (known.contains(name.text()) || is_falsy(value)) return;
    if (name.is_text("ds_zero_partition_groups")) {
      throw_cannot_run("it has {}, and the partitions of experts are not supported", name.text());
    }
    throw_cannot_run("its optimizer has the unknown field {}, which may change the layout",
                     quote(name.text()));
  });
}

/// A stage is a number or a ZeroStageEnum. Python pickles an enum as a call of its class with its
/// value, but early releases of 3.11, such as Debian 12's, as getattr(class, name).
int64_t stage_number(Value stage) {
  if (!stage.is_object()) return stage.integer();
  if (!stage.is_named("getattr")) return stage.arguments(1)[0].integer();
  const std::string_view name = stage.arguments(2)[1].text();
  if (name == "optimizer_states") return 1;
  if (name == "gradients") return 2;
  if (name == "weights") return 3;
  throw_cannot_run("the ZeRO stage {} is not supported", quote(name));
}

void refuse_nvme(Value root) {
  const Value zero = item_or_none(item_or_none(root, "ds_config"), "zero_optimization");
  if (item_or_none(item_or_none(zero, "offload_optimizer"), "device").is_text("nvme")) {
    throw_cannot_run("its optimizer is offloaded to NVMe, whose swap files are not supported");
  }
}

NestingPath path_of_group_state(size_t group, const std::string& name) {
  return {"optim", "group_state", std::to_string(group), name};
}

class ZeroReader {
 public:
  explicit ZeroReader(StateDictBuilder& builder)
      : builder_(builder), origin_(builder.origin()), job_(std::make_shared<SavedJob>()) {}

  void read(int threads) {
    find_files();
    const bool all_read = import_each_rank(
        builder_, threads, [&] { return job_->world_size; },
        [&](int rank) { return job_->optimizer_file(rank); },
        [&](Importer& importer, int rank) { read_optimizer(importer, rank); });
    origin_.world_size = job_->world_size;
    origin_.likely_writer = fmt::format("DeepSpeed ZeRO-{}", job_->stage);
    ModelFiles model_files(builder_, *job_);
    if (!all_read || !model_files.read(threads)) return;

    match_groups();
    for (const std::string& state : states_) place(state);
    forbid_reshard_of_own_group_state();
    model_files.add_tied_names();
    check_padding();
    job_->module_keys = model_files.module_keys();
    job_->entry_count = builder_.entries_of_origin().size();
    origin_.extras = job_;
  }

 private:
  /// What the optimizer files say of one flat group.
  struct StoredGroup {
    std::vector<FlatArray> arrays;  ///< The master weights come first.
    std::vector<int64_t> gaps;
    bool uses_muon = false;
    bool has_own_step = false;  ///< Its count of steps is not that of optim.step.
    bool has_step = false;
    std::optional<double> step;
  };

  void find_files() {
    bool has_files = false;
    for (const FileInfo& file : origin_.folder.listing()) {
      if (file.is_folder && file.name == "offloaded_tensors") {
        throw_cannot_run("{} has tensors that were offloaded to NVMe, which is not supported",
                         printable(origin_.path));
      }
      const std::optional<OptimizerFile> parsed = parse_optimizer_file(file.name);
      if (!parsed) continue;
      if (parsed->rank < limits::kRanks) {
        job_->world_size = std::max(job_->world_size, static_cast<int>(parsed->rank + 1));
      }
      if (has_files && job_->is_bf16 != parsed->is_bf16) {
        throw_cannot_run("{} has optimizer files both with and without \"bf16_\", from two saves",
                         printable(origin_.path));
      }
      has_files = true;
      job_->is_bf16 = parsed->is_bf16;
    }
    job_->sequence_ranks = find_sequence_ranks(origin_.folder).value_or(1);
    if (job_->sequence_ranks > 1) {
      job_->forbid_reshard(
          "its files are named after the sequence-parallel ranks of Ulysses, and the names that a "
          "new job looks for depend on its version and its groups");
    }
  }

  void read_stage(Value state) {
    const Value stage = item_or_none(state, "zero_stage");
    job_->has_bf16_optimizer = stage.is(Kind::none);
    const int64_t number = job_->has_bf16_optimizer ? 1 : stage_number(stage);
    if (number < 1 || number > 3) throw_cannot_run("ZeRO stage {} is not supported", number);
    if (has_groups_ && number != job_->stage) {
      throw_damage(Code::record_mismatch, "it is of stage {}, and an earlier file of stage {}",
                   number, job_->stage);
    }
    job_->stage = number;
  }

  /// If the last ranks' files are missing, only the partition count shows it.
  void read_world_size(Value counts) {
    const pickle::Values each = counts.is_sequence() ? counts.items() : pickle::Values{counts};
    for (const Value& count : each) {
      if (count.integer() != each[0].integer()) {
        throw_cannot_run("its partition_count differs by group, as that of experts does");
      }
      if (count.integer() < job_->world_size || count.integer() > limits::kRanks) {
        throw_cannot_run("it is one of {} partitions, but the folder has {} ranks", count.integer(),
                         job_->world_size);
      }
      job_->world_size = static_cast<int>(count.integer());
    }
  }

  void read_optimizer(Importer& importer, int rank) {
    refuse_nvme(importer.archive().root());
    const Value state = get_item(importer.archive().root(), "optimizer_state_dict");
    refuse_unknown_fields(state);
    read_stage(state);
    read_world_size(get_item(state, "partition_count"));
    for (const Value& global : importer.archive().globals()) {
      if (global.is_named("fragment_address")) job_->fragment_module = global.module();
    }

    const pickle::Values& masters =
        get_item(state, job_->is_stage_3() ? "fp32_flat_groups" : "single_partition_of_fp32_groups")
            .sequence();
    if (has_groups_ && masters.size() != groups_.size()) {
      throw_damage(Code::record_mismatch, "it has {} flat groups, and an earlier file has {}",
                   masters.size(), groups_.size());
    }
    has_groups_ = true;
    groups_.resize(masters.size());
    const Value inner =
        item_or_none(state, job_->is_stage_3() ? "optimizer_state_dict" : "base_optimizer_state");
    const pickle::Values states = states_by_group(inner, groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group) {
      add_partition(importer, group, /*state=*/"", rank, require_tensor(masters[group]));
    }
    for (size_t group = 0; group < groups_.size(); ++group) {
      for_each_item(states[group], [&](Value name, Value value) {
        read_state(importer, group, std::string(name.text()), rank, value);
      });
    }
    add_other_counters(importer, state, inner);
    if (const Value* settings = pickle::find_item(inner, "param_groups")) {
      add_param_groups(importer, *settings, rank);
    }
    add_keyless_values(importer, state, inner, rank);
    if (rank == 0) read_settings(importer, state, inner);
  }

  static void add_keyless_values(Importer& importer, Value state, Value inner, int rank) {
    const Value root = importer.archive().root();
    add_own_values(importer, state, item_or_none(root, "ds_config"), rank);
    // The job loads its config and its version from the model files, and never from here.
    for_each_item(root, [&](Value name, Value value) {
      if (!name.is(Kind::text) || name.is_text("optimizer_state_dict")) return;
      importer.add_keyless(fmt::format("optim.{}", name.text()), KeylessKind::setting, value);
    });
    for_each_item(inner, [&](Value name, Value value) {
      if (!name.is(Kind::text) || name.is_text("state") || name.is_text("param_groups")) return;
      importer.add_keyless(fmt::format("optim.{}", name.text()), KeylessKind::state, value);
    });
  }

  void read_state(Importer& importer, size_t group, const std::string& name, int rank,
                  Value value) {
    const std::optional<PlainTensor> tensor = torch_save::as_plain_tensor(value);
    if (name == "step") {
      read_step(importer, group, rank, value);
    } else if (tensor && !tensor->shape.empty() && !name.empty()) {
      add_partition(importer, group, name, rank, *tensor);
    } else if (!value.is(Kind::none)) {
      const NestingPath path = path_of_group_state(group, name);
      if (rank == 0) importer.add_whole(path, value);
      importer.add_keyless(join_path(path), KeylessKind::copy, value);
      if (torch_save::as_foreign_tensor(value)) {
        job_->forbid_reshard(fmt::format("the optimizer's {} is a tensor subclass", quote(name)));
      }
    }
  }

  void read_step(Importer& importer, size_t group, int rank, Value step) {
    const std::optional<double> count =
        counters_.add(importer, fmt::format("step of group {}", group), step);
    if (rank == 0) {
      groups_[group].has_step = true;
      groups_[group].step = count;
    }
    if (rank == 0 && !has_step_) {
      importer.add_whole({"optim", "step"}, step);
      has_step_ = true;
      first_step_ = count;
    } else if (rank == 0 && first_step_ && count && count != first_step_) {
      importer.add_whole(path_of_group_state(group, "step"), step);
      groups_[group].has_own_step = true;
    }
    if (!count) return;
    importer.add_keyless(
        groups_[group].has_own_step ? join_path(path_of_group_state(group, "step")) : "optim.step",
        KeylessKind::copy, Value(*count));
  }

  /// Some optimizers count their steps in param_groups, and a dynamic loss scaler counts too.
  void add_other_counters(Importer& importer, Value state, Value inner) {
    if (const auto count = counters_.add(importer, "base_optimizer_state_step",
                                         item_or_none(state, "base_optimizer_state_step"))) {
      importer.add_keyless("optim.step", KeylessKind::copy, Value(*count));
    }
    if (const Value* count =
            pickle::find_attribute(item_or_none(state, "loss_scaler"), "cur_iter")) {
      counters_.add(importer, "loss_scaler.cur_iter", *count);
    }
    const Value settings = item_or_none(inner, "param_groups");
    for (size_t group = 0; settings.is_sequence() && group < settings.items().size(); ++group) {
      counters_.add(importer, fmt::format("param_groups.{}.step", group),
                    item_or_none(settings.items()[group], "step"));
    }
  }

  void read_settings(Importer& importer, Value state, Value inner) {
    if (inner.is_sequence()) job_->forbid_reshard("it was saved with elastic_checkpoint");
    if (const Value* step = pickle::find_item(state, "base_optimizer_state_step")) {
      if (!has_step_) importer.add_whole({"optim", "step"}, *step);
    }
    if (const Value* settings = pickle::find_item(inner, "param_groups")) {
      const pickle::Values& each = settings->sequence();
      for (size_t group = 0; group < std::min(each.size(), groups_.size()); ++group) {
        groups_[group].uses_muon = !is_falsy(item_or_none(each[group], "use_muon"));
      }
    }
    const Value gaps = item_or_none(state, "param_alignment_paddings");
    if (is_falsy(gaps)) return;
    for (size_t group = 0; group < groups_.size(); ++group) {
      for (const Value& gap : gaps.sequence(groups_.size())[group].sequence()) {
        importer.archive().budget().spend(sizeof(int64_t));
        if (gap.integer() < 0 || gap.integer() > kMiB) {
          throw_damage("its param_alignment_paddings has {}", gap.integer());
        }
        groups_[group].gaps.push_back(gap.integer());
      }
    }
  }

  void add_partition(Importer& importer, size_t group, const std::string& state, int rank,
                     const PlainTensor& tensor) {
    constexpr size_t kMostStates = 64;
    importer.archive().budget().spend(kItemCost);
    if (std::ranges::count(states_, state) == 0) states_.push_back(state);
    if (states_.size() > kMostStates) {
      throw_damage(Code::limit, "its optimizer has more than {} kinds of state", kMostStates);
    }
    std::vector<FlatArray>& arrays = groups_[group].arrays;
    auto array = std::ranges::find(arrays, state, &FlatArray::state);
    if (array == arrays.end()) {
      array = arrays.insert(array, {.state = state, .dtype = tensor.dtype});
    }
    array->storages[rank] =
        fmt::format("{} {} {}", dtype_name(tensor.dtype), format_shape(tensor.shape),
                    importer.archive().storage(tensor.storage).crc);
    if (tensor.shape.size() != 1 || tensor.shape[0] > limits::kTensorBytes ||
        tensor.dtype != array->dtype || tensor.quantization) {
      array->is_irregular = true;
      return;
    }
    array->partitions.resize(rank + 1);
    array->partitions[rank] = {tensor.shape[0], importer.tensor_chunk(tensor)};
  }

  void match_groups() {
    if (job_->groups.size() != groups_.size()) {
      throw_cannot_run(
          "{} has {} flat groups and param_shapes for {}; this layout is not supported",
          printable(origin_.path), groups_.size(), job_->groups.size());
    }
    for (size_t number = 0; number < groups_.size(); ++number) {
      FlatGroup& group = job_->groups[number];
      for (FlatArray& array : groups_[number].arrays) array.partitions.resize(job_->world_size);
      group.length_on_rank_0 = groups_[number].arrays[0].partitions[0].length;
      group.gaps = groups_[number].gaps;
      group.has_step = groups_[number].has_step;
      group.step = groups_[number].step;
      if (!group.gaps.empty() && group.gaps.size() != group.params.size()) {
        throw_cannot_run("{}: param_alignment_paddings and param_shapes differ in length",
                         printable(origin_.path));
      }
    }
  }

  void place(const std::string& state) {
    bool is_unread = false;
    for (size_t number = 0; number < groups_.size(); ++number) {
      const StoredGroup& stored = groups_[number];
      const auto array = std::ranges::find(stored.arrays, state, &FlatArray::state);
      if (array == stored.arrays.end()) continue;
      FlatGroup& group = job_->groups[number];
      if (stored.uses_muon && !job_->is_stage_3()) {
        job_->forbid_reshard("under stages 1 and 2, Muon's momentum is not partitioned");
      }
      if (!place_array(builder_, *job_, group, *array, stored.uses_muon)) {
        if (!has_layout_of_its_own(*array)) throw_unknown_layout(number, state);
        add_keyless_array(number, *array);
        is_unread = true;
      } else if (!state.empty()) {
        group.states.push_back(state);
      }
    }
    if (is_unread) leave_unread(state);
  }

  /// The name lies among those of the parameters' states, so that a glob which selects an 8-bit
  /// optimizer's codes selects their scales too.
  void add_keyless_array(size_t group, const FlatArray& array) {
    for (const auto& [rank, storage] : array.storages) {
      Sha256 hash;
      hash.add(storage);
      builder_.add_keyless({join_path(path_of(fmt::format("group_{}", group), array.state)),
                            KeylessKind::state, rank, job_->optimizer_file(rank), hash.finish()});
    }
  }

  /// A value that differs between ranks describes their partitions, as the scale of 8-bit codes
  /// does, and fits no others.
  void forbid_reshard_of_own_group_state() {
    for (const KeylessValue& value : origin_.keyless_values) {
      if (!value.key.starts_with("optim.group_state.") || value.key.ends_with(".step")) continue;
      job_->forbid_reshard(fmt::format("{} differs between ranks", quote(value.key)));
    }
  }

  /// A rank's partition of a group may be all padding. No entry uses that record, so no job would
  /// check its CRC, and it is checked here.
  void check_padding() {
    const StateDict& state_dict = builder_.so_far();
    std::vector<bool> is_used(state_dict.record_count());
    const auto use = [&](ChunkRef copy) { is_used[copy.chunk().record] = true; };
    for (const Entry& entry : state_dict.entries()) for_each_copy(entry, use);
    for (const WorkingCopy& copy : state_dict.working_copies()) for_each_copy(copy.weights, use);
    for (uint32_t number = 0; number < is_used.size(); ++number) {
      const Record& record = state_dict.record(number);
      const DataFile& file = state_dict.file(record.file);
      if (is_used[number] || record.crc == 0) continue;
      if (record.stored.length > kMiB) {
        origin_.partly_read_files.insert(file.name);
      } else if (crc_of(read_for_index(*file.content, record.stored)) != record.crc) {
        builder_.report(make_finding(Code::checksum,
                                     {.file = file.name,
                                      .message = fmt::format("the padding at byte {} fails its CRC",
                                                             record.stored.offset)}));
      }
    }
  }

  /// Whether an array that fits no layout may be sound, since an optimizer may keep any tensors on
  /// all ranks alike.
  static bool has_layout_of_its_own(const FlatArray& array) {
    if (array.state.empty() || array.state.starts_with("exp_avg")) return false;
    return array.is_irregular || std::ranges::all_of(array.partitions, [&](const auto& partition) {
             return partition.length == array.partitions[0].length;
           });
  }

  [[noreturn]] void throw_unknown_layout(size_t group, const std::string& state) const {
    throw_cannot_run(
        "{}: the partitions of {} of group {} do not fit param_shapes; this ZeRO layout is not "
        "supported",
        printable(origin_.path), state.empty() ? "the master weights" : quote(state), group);
  }

  /// Warns of a state that fits no layout, such as an 8-bit optimizer's values for each block. The
  /// weights can still be read.
  void leave_unread(const std::string& state) {
    const std::string reason =
        fmt::format("the optimizer's {} does not have one value for each element", quote(state));
    job_->forbid_reshard(reason);
    builder_.report(make_finding(Code::unread, {.message = reason + ", and has no key"}),
                    {.prefix = "optim."});
    for (int rank = 0; rank < job_->world_size; ++rank) {
      origin_.partly_read_files.insert(job_->optimizer_file(rank));
    }
  }

  StateDictBuilder& builder_;
  Origin& origin_;
  std::shared_ptr<SavedJob> job_;
  bool has_groups_ = false;
  bool has_step_ = false;
  std::optional<double> first_step_;  ///< The value of optim.step.
  torch_save::CounterCopies counters_{builder_};
  std::vector<StoredGroup> groups_;
  std::vector<std::string> states_;  ///< The names of all arrays, as they first came.
};

}  // namespace

bool import_each_rank(StateDictBuilder& builder, int threads,
                      const std::function<int()>& rank_count,
                      const std::function<std::string(int rank)>& name_of_rank,
                      const std::function<void(Importer&, int rank)>& read) {
  bool all_read = true;
  for (int rank = 0; rank < rank_count();) {
    std::vector<torch_save::RankFile> files;
    for (; rank < rank_count(); ++rank) files.push_back({{.name = name_of_rank(rank)}, rank});
    const std::vector<bool> were_read = torch_save::import_files(
        builder, files, threads,
        [&](size_t i, Importer& importer) { read(importer, files[i].rank); });
    all_read = all_read && std::ranges::count(were_read, false) == 0;
  }
  return all_read;
}

void read_folder(StateDictBuilder& builder, int threads) { ZeroReader(builder).read(threads); }

}  // namespace shardkit::deepspeed
