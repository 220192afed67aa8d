#include "formats/deepspeed/portable_form.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "formats/deepspeed/group_settings.hpp"
#include "formats/deepspeed/saved_job.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::string_view kGroupsKey = "optim.param_groups";
constexpr std::string_view kStepKey = "optim.step";

/// get_state_dict() leaves the wrappers of activation checkpointing and torch.compile out of a
/// name.
std::string unwrapped_name(const std::string& name) {
  std::vector<std::string> steps = split(name, '.');
  std::erase(steps, "_checkpoint_wrapped_module");
  std::erase(steps, "_orig_mod");
  return join(steps, ".");
}

/// The record that the reader made for an object; nothing if there is no such object.
std::optional<DataFile> record_of_object(const StateDict& stored, std::string_view key) {
  const Entry* entry = stored.find(key);
  if (entry == nullptr || entry->is_tensor || entry->unusable()) return std::nullopt;
  const Chunk& chunk = entry->chunks().at(0);
  const DataFile& file = stored.file_of(chunk);
  const auto content = std::make_shared<Splice>();
  content->append(file.content, stored.record(chunk.record).stored);
  return DataFile{.name = file.name, .content = content, .synthetic = true};
}

class FormMaker {
 public:
  FormMaker(const StateDict& stored, const SavedJob& job)
      : stored_(stored), job_(job), builder_(StateDictBuilder::sharing_storage_of(stored)) {
    builder_.keep_findings_of(stored);
    for (const std::string& key : job.module_keys) {
      module_order_.emplace(unwrapped_name(key), module_order_.size());
    }
    if (const std::optional<DataFile> config = record_of_object(stored, "ds_config")) {
      ds_config_ = config_archive_.emplace(config->content).root();
    }
    if (const std::optional<DataFile> version = record_of_object(stored, "ds_version")) {
      const torch_save::Archive archive(version->content);
      if (archive.root().is(Kind::text)) ds_version_ = archive.root().text();
    }
  }

  PortableForm make() && {
    std::optional<torch_save::Importer> importer;
    if (const std::optional<DataFile> record = record_of_object(stored_, kGroupsKey)) {
      importer.emplace(builder_, *record, /*rank=*/0);
    }
    const std::optional<Members> members =
        importer ? find_members(importer->archive().root()) : std::nullopt;
    for (const Entry& entry : stored_.entries()) {
      if (!members || entry.key != kGroupsKey) add_unwrapped(entry);
    }
    if (importer && members) {
      add_groups(*importer, *members);
    } else {
      doubt_all_state(importer
                          ? "the optimizer's param_groups do not say which parameters each has"
                          : "the job saved no param_groups, and so no settings for this state");
    }
    std::vector<OptimizerDoubt> doubts;
    for (auto& [reason, keys] : doubts_) doubts.push_back({reason, std::move(keys)});
    return {std::move(builder_).finish(), std::move(originals_), std::move(doubts)};
  }

 private:
  /// For each of the optimizer's groups, the numbers of its flat groups.
  using Members = std::vector<std::vector<size_t>>;

  /// Returns nothing unless the groups list each flat group once.
  [[nodiscard]] std::optional<Members> find_members(Value groups) const {
    if (!groups.is_sequence()) return std::nullopt;
    Members members;
    std::set<size_t> listed;
    for (const Value& group : groups.items()) {
      const Value numbers = item_or_none(group, "params");
      if (!numbers.is_sequence()) return std::nullopt;
      members.emplace_back();
      for (const Value& number : numbers.items()) {
        if (!number.is(Kind::integer)) return std::nullopt;
        const auto flat = static_cast<size_t>(number.integer());
        if (flat >= job_.groups.size() || !listed.insert(flat).second) return std::nullopt;
        members.back().push_back(flat);
      }
    }
    return listed.size() == job_.groups.size() ? std::optional(members) : std::nullopt;
  }

  void add_copy(const Entry& original, const NestingPath& path) {
    Entry copy = original.copied_to(join_path(path), path);
    originals_[copy.key] = original.key;
    builder_.add_entry(std::move(copy));
  }

  void add_unwrapped(const Entry& entry) {
    NestingPath path = path_or_key(entry);
    const bool is_weight = path.size() == 2 && path == path_of(path[1].text());
    const bool is_state = path.size() == 4 && path == path_of(path[2].text(), path[3].text());
    if (is_weight) path[1] = unwrapped_name(path[1].text());
    if (is_state) path[2] = unwrapped_name(path[2].text());
    const std::string key = join_path(path);
    if (is_state) state_keys_[path[2].text()].push_back(key);
    if (key == entry.key) {
      builder_.add_entry(entry);
    } else if (stored_.find(key) == nullptr) {
      // A tied weight may be there under its plain name already.
      add_copy(entry, path);
    }
  }

  void doubt_all_state(const std::string& reason) {
    for (const auto& [name, keys] : state_keys_) {
      std::ranges::copy(keys, std::back_inserter(doubts_[reason]));
    }
  }

  void add_groups(torch_save::Importer& importer, const Members& members) {
    torch_save::Archive& archive = importer.archive();
    for (size_t number = 0; number < members.size(); ++number) {
      const Value group = archive.root().items()[number];
      const NestingPath path{"optim", "param_groups",
                             PathStep::position(static_cast<int64_t>(number))};
      std::vector<std::string> states;
      for (const size_t flat : members[number]) {
        std::ranges::copy(job_.groups[flat].states, std::back_inserter(states));
      }
      const bool is_adam = is_adam_group(group, states, ds_config_);
      for (const size_t flat : members[number]) add_scalar_states(flat, group, is_adam);
      if (is_adam) {
        for (const DoubtfulSetting& setting : complete_adam_group(group, ds_config_, ds_version_)) {
          doubts_[setting.reason].push_back(join_path(path) + "." + setting.name);
        }
      } else {
        complete_sgd_group(group);
      }
      replace_item(group, "params", list_names(archive.document(), members[number]));
      for (const torch_save::Leaf& leaf : torch_save::flatten(group, path, archive.budget())) {
        importer.add_whole(leaf.path, leaf.value);
        originals_[join_path(leaf.path)] = kGroupsKey;
      }
    }
  }

  /// The names are in the module's order, since the stored one changes with the world size.
  [[nodiscard]] Value list_names(pickle::Document& document, std::span<const size_t> flats) const {
    std::vector<std::string> names;
    for (const size_t flat : flats) {
      for (const Param& param : job_.groups[flat].params) {
        names.push_back(unwrapped_name(param.name));
      }
    }
    std::ranges::stable_sort(names, {}, [&](const std::string& name) {
      const auto found = module_order_.find(name);
      return found != module_order_.end() ? found->second : module_order_.size();
    });
    const Value list = document.make(Kind::list);
    for (const std::string& name : names) list.items().push_back(document.text(name));
    return list;
  }

  /// What the optimizer keeps once for a flat group, PyTorch's keeps for each parameter.
  void add_scalar_states(size_t flat, Value settings, bool is_adam) {
    const FlatGroup& group = job_.groups[flat];
    std::map<std::string, Entry> scalars = stored_scalars(flat);
    if (is_adam && !group.states.empty()) {
      if (const std::optional<double> count = count_of_steps(group, settings)) {
        scalars["step"] = step_tensor(*count);
      }
    }
    for (const Param& param : group.params) {
      const std::string name = unwrapped_name(param.name);
      for (const auto& [state, scalar] : scalars) add_copy(scalar, path_of(name, state));
      if (!is_adam || group.states.empty() || scalars.contains("step")) continue;
      std::ranges::copy(
          state_keys_[name],
          std::back_inserter(doubts_["no file says how many steps made these moments of Adam"]));
    }
  }

  [[nodiscard]] std::map<std::string, Entry> stored_scalars(size_t flat) const {
    std::map<std::string, Entry> scalars;
    const Entry* step = stored_.find(kStepKey);
    if (step != nullptr && job_.groups[flat].has_step) scalars["step"] = *step;
    const std::string prefix = fmt::format("optim.group_state.{}.", flat);
    for (const Entry& entry : stored_.entries()) {
      if (!entry.key.starts_with(prefix)) continue;
      const std::string state = entry.key.substr(prefix.size());
      if (state == "step" || (entry.is_tensor && entry.shape.empty())) scalars[state] = entry;
    }
    return scalars;
  }

  /// DeepSpeed's FusedAdam counts in its state, and leaves a 0 in its groups. Apex's counts only in
  /// its groups, once a call, and stage 3 makes a call for each flat group.
  [[nodiscard]] std::optional<double> count_of_steps(const FlatGroup& group, Value settings) const {
    if (group.has_step) return group.step;
    const Value count = item_or_none(settings, "step");
    if (!count.is(Kind::integer) || count.integer() < 1) return std::nullopt;
    if (job_.is_stage_3() && job_.groups.size() > 1) return std::nullopt;
    return static_cast<double>(count.integer());
  }

  /// PyTorch's Adam loads its count into a float32 tensor, where the others save an int.
  Entry step_tensor(double count) {
    const auto number = static_cast<float>(count);
    std::string bytes(sizeof number, '\0');
    std::memcpy(bytes.data(), &number, sizeof number);
    Record record{.stored = {0, std::ssize(bytes)}, .crc = crc_of(bytes), .bare = true};
    record.file = builder_.add_file({.name = std::string(kStepKey),
                                     .content = std::make_shared<MemoryBytes>(std::move(bytes)),
                                     .synthetic = true});
    Entry entry({.key = std::string(kStepKey), .dtype = DType::float32});
    entry.add_chunk(whole_box(entry.shape),
                    {.record = builder_.add_record(record), .view = builder_.add_view({})});
    return entry;
  }

  const StateDict& stored_;
  const SavedJob& job_;
  StateDictBuilder builder_;
  std::optional<torch_save::Archive> config_archive_;
  Value ds_config_;
  std::string ds_version_;
  std::map<std::string, size_t> module_order_;
  std::map<std::string, std::vector<std::string>> state_keys_;  ///< By their parameters' names.
  std::map<std::string, std::string> originals_;
  std::map<std::string, std::vector<std::string>> doubts_;  ///< The keys, by the reason.
};

}  // namespace

std::optional<PortableForm> make_portable_form(const StateDict& stored) {
  const auto* job = dynamic_cast<const SavedJob*>(stored.origin().extras.get());
  if (job == nullptr || stored.incomplete()) return std::nullopt;
  return FormMaker(stored, *job).make();
}

}  // namespace shardkit::deepspeed
