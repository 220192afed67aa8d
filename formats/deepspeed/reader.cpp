#include "formats/deepspeed/reader.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"
#include "lib/transform/flat_space.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::find_item;
using pickle::get_item;
using pickle::Kind;
using pickle::Value;
using torch_save::Importer;
using torch_save::PlainTensor;

constexpr std::string_view kBf16Prefix = "bf16_";
constexpr std::string_view kOptimizerPattern = "zero_pp_rank_#_mp_rank_#_optim_states.pt";
/// The flat arrays, which all have one layout: the unnamed master weights, then Adam's moments.
constexpr std::array<std::string_view, 3> kArrays = {"", "exp_avg", "exp_avg_sq"};
constexpr size_t kMasterWeights = 0;

/// What a parameter or a piece of an array counts for in a file's WorkBudget.
constexpr size_t kItemCost = 256;

struct OptimizerFileRanks {
  int64_t rank = 0;
  int64_t model_parallel_rank = 0;
};

/// Nothing if it is not the name of an optimizer file.
std::optional<OptimizerFileRanks> optimizer_file_ranks(std::string_view name) {
  if (name.starts_with(kBf16Prefix)) name.remove_prefix(kBf16Prefix.size());
  const std::vector<int64_t> numbers = match_numbers(kOptimizerPattern, name);
  if (numbers.empty()) return std::nullopt;
  return OptimizerFileRanks{.rank = numbers[0], .model_parallel_rank = numbers[1]};
}

struct Param {
  std::string name;
  Shape shape;
};

/// A piece of a flat array. Each rank has one for each parameter group.
struct Piece {
  int64_t length = 0;
  Chunk chunk;
};

template <class Visit>
void for_each_item(Value mapping, const Visit& visit) {
  const std::vector<Value>* items = pickle::mapping_items(mapping);
  for (size_t i = 0; items != nullptr && i < items->size(); i += 2) {
    visit((*items)[i], (*items)[i + 1]);
  }
}

Value item_or_none(Value mapping, std::string_view key) {
  const Value* found = find_item(mapping, key);
  return found != nullptr ? *found : Value();
}

std::vector<Param> read_params(Value shapes, WorkBudget& budget) {
  std::vector<Param> params;
  for_each_item(shapes, [&](Value name, Value shape) {
    require_key_length(name.text().size());
    budget.spend(name.text().size() + kItemCost);
    params.push_back({std::string(name.text()), pickle::to_shape(shape)});
    if (checked_volume(params.back().shape).value_or(limits::kTensorBytes) >=
        limits::kTensorBytes) {
      throw_damage(Code::limit, "{} is past the limit of a tensor's size", quote(name.text()));
    }
  });
  return params;
}

PlainTensor require_tensor(Value value) {
  std::optional<PlainTensor> tensor = torch_save::as_plain_tensor(value);
  if (!tensor || tensor->quantization) {
    throw_damage("it has {} where a tensor belongs", pickle::describe_kind(value));
  }
  return std::move(*tensor);
}

class ZeroReader {
 public:
  explicit ZeroReader(CheckpointBuilder& builder) : builder_(builder), origin_(builder.origin()) {}

  void read() {
    const std::string prefix = find_files();
    bool all_read = true;
    for (int rank = 0; rank < world_size_; ++rank) {
      const IndexFile file{
          .name = fmt::format("{}zero_pp_rank_{}_mp_rank_00_optim_states.pt", prefix, rank)};
      const auto read_file = [&](Importer& importer) { read_optimizer(importer, rank); };
      const bool was_read = torch_save::import_file(builder_, file, rank, read_file);
      all_read = all_read && was_read;
    }
    origin_.world_size = world_size_;
    origin_.likely_writer = fmt::format("DeepSpeed ZeRO-{}", stage_);
    if (!all_read) return;

    // Under stage 3 each rank has a model file; under the others there is one for all.
    for (int rank = 0; rank < (stage_ == 3 ? world_size_ : 1); ++rank) {
      const IndexFile file{.name = (stage_ == 3 ? fmt::format("zero_pp_rank_{}_", rank) : "") +
                                   "mp_rank_00_model_states.pt"};
      // The file also has the working copy of the weights, in the dtype that the job computes in.
      origin_.partly_read_files.insert(file.name);
      const auto read_file = [&](Importer& importer) { read_model(importer, rank); };
      const bool was_read = torch_save::import_file(builder_, file, rank, read_file);
      all_read = all_read && was_read;
    }
    if (!all_read) return;

    for (size_t array = 0; array < kArrays.size(); ++array) {
      if (!dtypes_[array]) continue;
      if (stage_ == 3) {
        place_stage_3(array);
      } else {
        place_stage_1_or_2(array);
      }
    }
    add_tied_names();
  }

 private:
  /// Sets the world size from the listing, and returns what the optimizer files' names start with.
  std::string find_files() {
    std::string prefix;
    for (const FileInfo& file : origin_.folder.listing()) {
      const std::optional<OptimizerFileRanks> ranks = optimizer_file_ranks(file.name);
      if (!ranks) continue;
      if (ranks->rank < limits::kRanks) {
        world_size_ = std::max(world_size_, static_cast<int>(ranks->rank + 1));
      }
      prefix = file.name.starts_with(kBf16Prefix) ? kBf16Prefix : "";
    }
    return prefix;
  }

  void read_optimizer(Importer& importer, int rank) {
    const Value state = get_item(importer.archive().root(), "optimizer_state_dict");
    const Value stage = get_item(state, "zero_stage");
    stage_ = (stage.is_object() ? stage.arguments(1)[0] : stage).integer();
    if (stage_ < 1 || stage_ > 3) throw_cannot_run("ZeRO stage {} is not supported", stage_);
    // If the last ranks' files are missing, only the partition count shows it.
    const Value counts = get_item(state, "partition_count");
    for (const Value& count : counts.is_sequence() ? counts.items() : std::vector{counts}) {
      if (count.integer() < world_size_ || count.integer() > limits::kRanks) {
        throw_cannot_run("it is one of {} partitions, but the folder has {} ranks", count.integer(),
                         world_size_);
      }
      world_size_ = static_cast<int>(count.integer());
    }

    for (const Value& flat :
         get_item(state, stage_ == 3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups")
             .sequence()) {
      add_piece(importer, kMasterWeights, rank, flat);
    }
    const Value inner =
        item_or_none(state, stage_ == 3 ? "optimizer_state_dict" : "base_optimizer_state");
    const auto add_moments = [&](Value of_group) {
      for (size_t array = kMasterWeights + 1; array < kArrays.size(); ++array) {
        if (const Value* moment = find_item(of_group, kArrays[array])) {
          add_piece(importer, array, rank, *moment);
        }
      }
      const Value* step = find_item(of_group, "step");
      if (step != nullptr && rank == 0 && !has_step_) {
        has_step_ = true;
        importer.add_whole({"optim", "step"}, *step);
      }
    };
    // An elastic checkpoint has a list of the groups' states in place of a state dict.
    if (inner.is_sequence()) std::for_each(inner.items().begin(), inner.items().end(), add_moments);
    std::map<int64_t, Value> by_group;
    for_each_item(item_or_none(inner, "state"),
                  [&](Value group, Value of_group) { by_group[group.integer()] = of_group; });
    for (const auto& [group, of_group] : by_group) add_moments(of_group);
    const Value* groups = find_item(inner, "param_groups");
    if (groups != nullptr && rank == 0) {
      importer.add_whole({"optim", "param_groups"}, *groups);
    }
  }

  void add_piece(Importer& importer, size_t array, int rank, Value value) {
    const PlainTensor tensor = require_tensor(value);
    if (tensor.shape.size() != 1 || tensor.shape[0] > limits::kTensorBytes ||
        dtypes_[array].value_or(tensor.dtype) != tensor.dtype) {
      throw_cannot_run("its partitions are not flat tensors of one dtype, which is not supported");
    }
    importer.archive().budget().spend(kItemCost);
    dtypes_[array] = tensor.dtype;
    pieces_[array][rank].push_back({tensor.shape[0], importer.tensor_chunk(tensor)});
  }

  void read_model(Importer& importer, int rank) {
    const Value root = importer.archive().root();
    WorkBudget& budget = importer.archive().budget();
    std::map<std::string_view, Value> fragments;
    for_each_item(item_or_none(root, "frozen_param_fragments"),
                  [&](Value name, Value value) { fragments[name.text()] = value; });
    for (const Param& param : read_params(item_or_none(root, "frozen_param_shapes"), budget)) {
      if (!fragments.contains(param.name)) {
        throw_damage("the frozen parameter {} has no data", quote(param.name));
      }
      add_frozen(importer, param, fragments[param.name], rank);
    }
    if (rank > 0) return;

    for (const Value& group : get_item(root, "param_shapes").sequence()) {
      groups_.push_back(read_params(group, budget));
    }
    for_each_item(item_or_none(root, "shared_params"), [&](Value tied, Value stored) {
      budget.spend(tied.text().size() + stored.text().size());
      tied_.emplace_back(tied.text(), stored.text());
    });
    std::set<std::string_view> buffers;
    if (const Value names = item_or_none(root, "buffer_names"); names.is_sequence()) {
      for (const Value& name : names.items()) buffers.insert(name.text());
    }
    for_each_item(item_or_none(root, "module"), [&](Value name, Value value) {
      if (buffers.contains(name.text())) {
        importer.add_whole({"model", std::string(name.text())}, value);
      }
    });
    // The rest is the training state, and whatever the user passed as client_state.
    static const std::set<std::string_view> described = {
        "module",       "buffer_names",        "optimizer",
        "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
        "shared_params"};
    for_each_item(root, [&](Value name, Value value) {
      if (name.is(Kind::text) && !described.contains(name.text())) {
        importer.add_whole({std::string(name.text())}, value);
      }
    });
  }

  void add_frozen(Importer& importer, const Param& param, Value value, int rank) {
    if (stage_ != 3) {
      importer.add_whole({"model", param.name}, value);
      return;
    }
    const PlainTensor fragment = require_tensor(value);
    if (fragment.shape.size() != 1) {
      throw_damage("the fragment of {} is not flat", quote(param.name));
    }
    FlatSpace space;
    space.append(fragment.shape[0], importer.tensor_chunk(fragment));
    carve_partition(space, declare(param, kMasterWeights, fragment.dtype), /*flat_begin=*/0, rank);
  }

  size_t declare(const Param& param, size_t array, DType dtype) {
    const NestingPath path = array == kMasterWeights ? NestingPath{"model", param.name}
                                                     : NestingPath{"optim", "state", param.name,
                                                                   std::string(kArrays[array])};
    TensorTraits traits;
    if (!param.shape.empty()) traits.split_dim = 0;
    return builder_.declare(
        Entry({.key = join_path(path), .dtype = dtype, .shape = param.shape}, path, traits),
        /*file=*/"");
  }

  /// ZeRO-3 splits every parameter by itself, into equal pieces with padding in the last.
  void carve_partition(const FlatSpace& space, size_t entry, int64_t flat_begin, int rank) {
    const int64_t count = volume(builder_.so_far().entries()[entry].shape);
    const int64_t step = ceil_div(count, world_size_);
    space.carve(builder_, entry,
                {.flat_begin = flat_begin,
                 .tensor_begin = rank * step,
                 .length = std::clamp<int64_t>(count - rank * step, 0, step)});
  }

  [[noreturn]] void throw_misfit(size_t array, int64_t stored, int64_t needed) const {
    throw_cannot_run(
        "{}: the partitions of {} hold {} elements where param_shapes needs {}; this ZeRO layout "
        "is not supported",
        printable(origin_.path), array == kMasterWeights ? "the master weights" : kArrays[array],
        stored, needed);
  }

  void place_stage_3(size_t array) {
    for (int rank = 0; rank < world_size_; ++rank) {
      FlatSpace space;
      for (const Piece& piece : pieces_[array][rank]) space.append(piece.length, piece.chunk);
      int64_t at = 0;
      for (const std::vector<Param>& group : groups_) {
        for (const Param& param : group) {
          carve_partition(space, declare(param, array, *dtypes_[array]), at, rank);
          at += ceil_div(volume(param.shape), world_size_);
        }
      }
      if (at != space.size()) throw_misfit(array, space.size(), at);
    }
  }

  /// ZeRO-1 and 2 flatten a whole group, pad it to a multiple of twice the ranks, and split that.
  void place_stage_1_or_2(size_t array) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      FlatSpace space;
      for (int rank = 0; rank < world_size_; ++rank) {
        const std::vector<Piece>& pieces = pieces_[array][rank];
        if (pieces.size() == groups_.size()) {
          space.append(pieces[group].length, pieces[group].chunk);
        }
      }
      int64_t at = 0;
      for (const Param& param : groups_[group]) {
        space.carve(builder_, declare(param, array, *dtypes_[array]),
                    {.flat_begin = at, .length = volume(param.shape)});
        at += volume(param.shape);
      }
      const int64_t alignment = 2 * int64_t{world_size_};
      if (space.size() < at || round_up(space.size(), alignment) != round_up(at, alignment)) {
        throw_misfit(array, space.size(), at);
      }
    }
  }

  /// A tied parameter is a second entry over the same chunks.
  void add_tied_names() {
    for (const auto& [tied, stored] : tied_) {
      const NestingPath path{"model", tied};
      const Entry* original = builder_.so_far().find("model." + stored);
      if (original == nullptr || builder_.so_far().find(join_path(path)) != nullptr) continue;
      builder_.add_entry(original->copied_to(path));
    }
  }

  CheckpointBuilder& builder_;
  Origin& origin_;
  int world_size_ = 1;
  int64_t stage_ = 2;
  bool has_step_ = false;
  std::array<std::optional<DType>, kArrays.size()> dtypes_;
  std::array<std::map<int, std::vector<Piece>>, kArrays.size()> pieces_;
  std::vector<std::vector<Param>> groups_;
  std::vector<std::pair<std::string, std::string>> tied_;
};

}  // namespace

bool is_optimizer_file(const std::string& name) { return optimizer_file_ranks(name).has_value(); }

bool shows_model_parallelism(const std::string& name) {
  if (name.ends_with("states.pt") &&
      (name.find("expert_") != std::string::npos || name.starts_with("layer_"))) {
    return true;
  }
  const std::optional<OptimizerFileRanks> ranks = optimizer_file_ranks(name);
  return ranks && ranks->model_parallel_rank != 0;
}

void read_folder(CheckpointBuilder& builder) {
  builder.origin().kind_of_file = [](const std::string& name) {
    return is_optimizer_file(name) || name.ends_with("_model_states.pt") ? FileKind::own
                                                                         : FileKind::side;
  };
  ZeroReader(builder).read();
}

}  // namespace shardkit::deepspeed
