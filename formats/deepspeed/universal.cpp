#include "formats/deepspeed/reader.hpp"

#include <algorithm>
#include <set>

#include "lib/base/text.hpp"
#include "lib/transform/flat_space.hpp"

namespace shardkit::deepspeed {
namespace {

constexpr std::string_view kParamsFolder = "zero";
constexpr std::string_view kSettingsFile = "zero/optimizer_state.pt";
constexpr std::string_view kMastersStem = "fp32";

class UniversalReader {
 public:
  explicit UniversalReader(StateDictBuilder& builder)
      : builder_(builder), origin_(builder.origin()) {}

  void read() {
    const bool is_stage_3 = has_file_where(origin_.folder, [](const std::string& name) {
      return is_model_file(name) && name.starts_with("zero_pp_rank_");
    });
    job_.stage = is_stage_3 ? 3 : 2;
    job_.world_size = 0;
    origin_.likely_writer = "DeepSpeed ds_to_universal";
    read_file(std::string(kSettingsFile), [&](torch_save::Importer& file) { read_settings(file); });
    ModelFiles model_files(builder_, job_);
    if (!model_files.read()) return;
    // Only the partitions of frozen parameters still lie with ranks.
    origin_.world_size = is_stage_3 ? job_.world_size : 1;

    const Folder params = origin_.folder.subfolder(kParamsFolder);
    std::set<std::string> trained;
    for (size_t number = 0; number < job_.groups.size(); ++number) {
      FlatGroup& group = job_.groups[number];
      const std::set<std::string> stems = state_names_of(group, params);
      for (const Param& param : group.params) {
        trained.insert(param.name);
        read_param(number, param, stems);
      }
      std::ranges::remove_copy(stems, std::back_inserter(group.states), "step");
      group.has_step = steps_.contains(number);
      if (group.has_step) group.step = steps_[number];
    }
    // The files of untrained tensors add no entries. They are casts of what the module already has
    // in its own dtype.
    for (const std::string& name : model_files.module_keys()) {
      const std::string file = file_of(name, kMastersStem);
      if (!trained.contains(name) && is_safe_path(file) && origin_.folder.open(file)) {
        read_file(file, [](torch_save::Importer& /*file*/) {});
      }
    }
    model_files.add_tied_names();
    job_.module_keys = model_files.module_keys();
    origin_.extras = std::make_shared<SavedJob>(job_);
  }

 private:
  static std::string file_of(const std::string& param, std::string_view stem) {
    return fmt::format("{}/{}/{}.pt", kParamsFolder, param, stem);
  }

  void read_file(std::string name, const std::function<void(torch_save::Importer&)>& read) {
    torch_save::import_file(builder_, {.name = std::move(name)}, /*rank=*/0, read);
  }

  void add_step(torch_save::Importer& file, size_t group, pickle::Value step) {
    if (builder_.so_far().find("optim.step") == nullptr) file.add_whole({"optim", "step"}, step);
    const std::optional<double> count = counters_.number_of(file.archive(), step);
    steps_.emplace(group, count);
    if (count) file.add_keyless("optim.step", KeylessKind::copy, pickle::Value(*count));
  }

  void read_settings(torch_save::Importer& file) {
    const pickle::Value root = file.archive().root();
    const pickle::Value inner = item_or_none(root, "optimizer_state_dict");
    for_each_item(item_or_none(inner, "state"), [&](pickle::Value group, pickle::Value state) {
      const pickle::Value* step = pickle::find_item(state, "step");
      if (step != nullptr) add_step(file, static_cast<size_t>(group.integer()), *step);
    });
    if (const pickle::Value* settings = pickle::find_item(root, "param_groups")) {
      add_param_groups(file, *settings, /*rank=*/0);
    }
    add_own_values(file, root, item_or_none(root, "ds_config"), /*rank=*/0);
  }

  /// The states that any parameter of the group has a file for. The others need such a file too.
  [[nodiscard]] static std::set<std::string> state_names_of(const FlatGroup& group,
                                                            const Folder& all) {
    std::set<std::string> folders;
    for (const FileInfo& item : all.listing()) {
      if (item.is_folder) folders.insert(item.name);
    }
    std::set<std::string> stems;
    for (const Param& param : group.params) {
      if (!folders.contains(param.name)) continue;
      const Folder folder = all.subfolder(param.name);
      for (const FileInfo& item : folder.listing()) {
        if (!item.is_folder && item.name.ends_with(".pt") && !item.name.starts_with('.')) {
          stems.insert(item.name.substr(0, item.name.rfind('.')));
        }
      }
    }
    // Neither of Adam's moments is of use without the other.
    if (stems.contains("exp_avg") || stems.contains("exp_avg_sq")) {
      stems.insert({"exp_avg", "exp_avg_sq"});
    }
    stems.erase(std::string(kMastersStem));
    return stems;
  }

  void read_param(size_t group, const Param& param, const std::set<std::string>& stems) {
    read_file(file_of(param.name, kMastersStem),
              [&](torch_save::Importer& file) { add_tensor(file, param, /*state=*/""); });
    for (const std::string& stem : stems) {
      read_file(file_of(param.name, stem), [&](torch_save::Importer& file) {
        if (stem == "step") {
          add_step(file, group, file.archive().root());
        } else {
          add_tensor(file, param, stem);
        }
      });
    }
  }

  /// A tensor from stage 1 or 2 has its shape and lies in a dict. One from stage 3 is flat, and is
  /// the file's whole value.
  void add_tensor(torch_save::Importer& file, const Param& param, const std::string& state) {
    const pickle::Value root = file.archive().root();
    const pickle::Value value =
        root.is(pickle::Kind::dict) ? pickle::get_item(root, "param") : root;
    const torch_save::PlainTensor tensor = require_tensor(value);
    if (tensor.shape == Shape{param.size()}) {
      FlatSpace space;
      space.append(param.size(), file.tensor_chunk(tensor));
      space.carve(builder_, declare_param(builder_, param, state, tensor.dtype),
                  {.length = param.size()});
    } else if (tensor.shape == param.shape) {
      file.add_whole(path_of(param.name, state), value);
    } else {
      throw_cannot_run("it has the shape {} where param_shapes has {}, which is not supported",
                       format_shape(tensor.shape), format_shape(param.shape));
    }
  }

  StateDictBuilder& builder_;
  Origin& origin_;
  SavedJob job_;
  std::map<size_t, std::optional<double>> steps_;  ///< By the flat groups that have one.
  torch_save::CounterCopies counters_{builder_};
};

}  // namespace

bool is_universal_folder(const Folder& folder) {
  const bool has_params = std::ranges::any_of(folder.listing(), [](const FileInfo& item) {
    return item.is_folder && item.name == kParamsFolder;
  });
  return has_params && (has_file_where(folder, is_model_file) ||
                        folder.store().stat(folder.path_of(kSettingsFile)).has_value());
}

void read_universal(StateDictBuilder& builder) { UniversalReader(builder).read(); }

}  // namespace shardkit::deepspeed
