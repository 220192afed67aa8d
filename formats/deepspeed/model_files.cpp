#include "formats/deepspeed/reader.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "formats/common/index_file.hpp"
#include "formats/deepspeed/partitions.hpp"
#include "formats/torch_save/own_values.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/transform/flat_space.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;
using torch_save::Importer;
using torch_save::PlainTensor;

std::map<std::string_view, Value> by_name(Value mapping) {
  std::map<std::string_view, Value> items;
  for_each_item(mapping, [&](Value name, Value value) { items[name.text()] = value; });
  return items;
}

/// PyTorch's activation checkpointing adds a step to a parameter's name, but leaves that step out
/// of the module's state dict, so the name is also tried without it.
std::map<std::string_view, Value>::const_iterator find_in_module(
    const std::map<std::string_view, Value>& module, const std::string& name) {
  if (const auto found = module.find(name); found != module.end()) return found;
  std::vector<std::string> steps = split(name, '.');
  std::erase(steps, "_checkpoint_wrapped_module");
  return module.find(join(steps, "."));
}

std::vector<Param> read_params(Value shapes, WorkBudget& budget) {
  std::vector<Param> params;
  for_each_item(shapes, [&](Value name, Value shape) {
    require_key_length(name.text().size());
    budget.spend(name.text().size() + kItemCost);
    params.push_back({.name = std::string(name.text()), .shape = pickle::to_shape(shape)});
    if (checked_volume(params.back().shape).value_or(limits::kTensorBytes) >=
        limits::kTensorBytes) {
      throw_damage(Code::limit, "{} is past the limit of a tensor's size", quote(name.text()));
    }
  });
  return params;
}

/// A folder that has the job's further pieces is not read as ZeRO. They may lie on other hosts.
void refuse_parallelism(Value root, const Folder& folder) {
  const auto require_piece = [&](std::string_view word, const std::string& sign) {
    if (has_file_where(folder,
                       [&](const std::string& name) { return name.find(word) != name.npos; })) {
      return;
    }
    throw_damage(Code::missing_file,
                 "{}, and the job's other model-parallel pieces are missing; look for them on its "
                 "other hosts",
                 sign);
  };
  const Value size = item_or_none(root, "mp_world_size");
  if (size.is(Kind::integer) && size.integer() > 1) {
    const std::string sign = fmt::format("its mp_world_size is {}", size.integer());
    require_piece("mp_rank_01", sign);
    throw_cannot_run("{}, so it is one piece of a model-parallel job, which is not supported",
                     sign);
  }
  if (item_or_none(root, "num_experts").is_sequence() &&
      !is_falsy(item_or_none(root, "num_experts")) &&
      is_falsy(item_or_none(root, "ds_autoep_layers"))) {
    require_piece("_expert_", "it has num_experts");
  }
  for (const char* field : {"num_experts", "has_moe_layers", "ds_autoep_layers"}) {
    if (!is_falsy(item_or_none(root, field))) {
      throw_cannot_run("it has {}, and the partitions of experts are not supported", field);
    }
  }
}

/// A storage's key, and the offset, shape and strides in it. Tied tensors have the same identity.
using Identity = std::tuple<std::string_view, int64_t, Shape, Shape>;

/// Returns nothing for an empty tensor, which has no memory to share.
std::optional<Identity> identity_of(Value value) {
  const std::optional<PlainTensor> tensor = torch_save::as_plain_tensor(value);
  if (!tensor || volume(tensor->shape) == 0) return std::nullopt;
  return Identity{tensor->storage.key, tensor->view.offset, tensor->shape, tensor->view.strides};
}

/// The engine's own values are the same on all ranks of a sound save, unlike its client's.
bool is_engine_state(const std::string& name) {
  static const std::set<std::string_view> names = {
      "global_steps",  "global_samples", "skipped_steps", "lr_scheduler",
      "dp_world_size", "mp_world_size",  "ds_config",     "ds_version"};
  return names.contains(name);
}

bool is_empty_tensor(Value value) {
  const std::optional<PlainTensor> tensor = torch_save::as_plain_tensor(value);
  return tensor && volume(tensor->shape) == 0;
}

}  // namespace

size_t declare_param(StateDictBuilder& builder, const Param& param, const std::string& state,
                     DType dtype) {
  const NestingPath path = path_of(param.name, state);
  TensorTraits traits;
  if (!param.shape.empty()) traits.split_dim = 0;
  return builder.declare(
      Entry({.key = join_path(path), .dtype = dtype, .shape = param.shape}, path, traits),
      /*file=*/"");
}

bool ModelFiles::read(int threads) {
  // The world size may be unknown until rank 0's file has been read.
  const auto rank_count = [&] { return job_.is_stage_3() ? std::max(job_.world_size, 1) : 1; };
  const auto name_of_rank = [&](int rank) { return job_.model_file(rank); };
  const bool all_read = import_each_rank(
      builder_, threads, rank_count, name_of_rank, [&](Importer& importer, int rank) {
        const Value root = importer.archive().root();
        if (rank == 0) {
          refuse_parallelism(root, builder_.origin().folder);
          read_job_size(root);
        }
        check_job_size(root);
        read_frozen(importer, rank);
        if (rank == 0) read_first(importer);
        if (job_.is_stage_3()) add_copies(importer, rank);
        for (const char* counter : {"global_steps", "global_samples", "skipped_steps"}) {
          counters_.add(importer, counter, item_or_none(root, counter));
        }
      });
  // Each rank's file has that rank's own buffers, and only rank 0's are entries.
  for (int rank = 0; job_.is_stage_3() && rank < rank_count(); ++rank) {
    builder_.origin().partly_read_files.insert(name_of_rank(rank));
  }
  return all_read;
}

void ModelFiles::read_job_size(Value root) {
  const Value config = item_or_none(root, "ds_config");
  const Value shards = item_or_none(item_or_none(config, "zero_optimization"), "mics_shard_size");
  const bool names_mics = job_.is_stage_3() && shards.is(Kind::integer) && shards.integer() > 0;
  if (job_.world_size == 0) {
    const int64_t size = (names_mics ? shards : pickle::get_item(root, "dp_world_size")).integer();
    if (size < 1 || size > limits::kRanks) throw_damage("it was saved by {} ranks", size);
    job_.world_size = static_cast<int>(size);
  }
  job_size_ = job_.world_size;

  const Value size = item_or_none(root, "dp_world_size");
  const bool has_replicas = size.is(Kind::integer) && size.integer() > job_.world_size &&
                            size.integer() % job_.world_size == 0;
  // A job that was given the path of its config saved only that, so the sizes alone must tell.
  const bool may_be_mics = job_.is_stage_3() && pickle::mapping_items(config) == nullptr;
  if (!names_mics && !(may_be_mics && has_replicas)) return;
  if (has_replicas) job_size_ = size.integer();
  job_.forbid_reshard(
      "it was saved under MiCS, whose partitions follow mics_shard_size and not the world size");
}

void ModelFiles::check_job_size(Value root) const {
  const Value size = item_or_none(root, "dp_world_size");
  if (size.is(Kind::integer) && size.integer() != job_size_) {
    throw_damage(Code::record_mismatch, "it was saved by {} ranks, and the other files by {}",
                 size.integer(), job_size_);
  }
}

void ModelFiles::read_first(Importer& importer) {
  const Value root = importer.archive().root();
  read_groups(importer);
  read_module(importer);

  for_each_item(root, [&](Value name, Value value) {
    if (!is_training_state(name)) return;
    importer.add_whole({std::string(name.text())}, value);
    whole_in_root_.emplace(name.text());
  });
  importer.mark_as_layout("dp_world_size");
}

void ModelFiles::add_copies(Importer& importer, int rank) {
  // An item that only rank 0 has counts as None on the other ranks.
  const auto add = [&](Value mapping, const std::set<std::string>& of_rank_0, bool is_module) {
    std::map<std::string, Value> items;
    for (const std::string& name : of_rank_0) items[name] = Value();
    for_each_item(mapping, [&](Value name, Value value) {
      if (is_module ? of_rank_0.contains(std::string(name.text())) : is_training_state(name)) {
        items[std::string(name.text())] = value;
      }
    });
    for (const auto& [name, value] : items) {
      if (is_module || is_engine_state(name)) {
        importer.add_keyless(is_module ? join_path(path_of(name)) : name, KeylessKind::copy, value);
      } else {
        add_client_state(importer, name, value, rank);
      }
    }
  };
  const Value root = importer.archive().root();
  add(root, whole_in_root_, /*is_module=*/false);
  add(item_or_none(root, "module"), whole_in_module_, /*is_module=*/true);
}

void ModelFiles::add_client_state(Importer& importer, const std::string& name, Value value,
                                  int rank) {
  OwnValues values;
  torch_save::list_own_values(importer.archive(), name, value, values);
  std::string digest;
  for (const auto& [key, own] : values) digest += key + own.digest;
  if (rank == 0) {
    client_digests_[name] = std::move(digest);
  } else if (digest != client_digests_[name]) {
    importer.add_whole(path_of_per_rank_value({name}, rank), value);
  }
}

void ModelFiles::read_frozen(Importer& importer, int rank) {
  const Value root = importer.archive().root();
  const std::map<std::string_view, Value> fragments =
      by_name(item_or_none(root, "frozen_param_fragments"));
  for (const Param& param :
       read_params(item_or_none(root, "frozen_param_shapes"), importer.archive().budget())) {
    const auto found = fragments.find(param.name);
    if (found == fragments.end()) {
      throw_damage("the frozen parameter {} has no data", quote(param.name));
    }
    if (rank == 0) job_.frozen.push_back(param);
    if (!job_.is_stage_3()) {
      importer.add_whole(path_of(param.name), found->second);
      continue;
    }
    const PlainTensor fragment = require_tensor(found->second);
    if (fragment.shape.size() != 1) {
      throw_damage("the fragment of {} is not flat", quote(param.name));
    }
    FlatSpace space;
    space.append(fragment.shape[0], importer.tensor_chunk(fragment));
    const Share share = stage_3_share(param.size(), job_.world_size, rank);
    space.carve(builder_, declare_param(builder_, param, /*state=*/"", fragment.dtype),
                {.tensor_begin = share.begin, .length = share.length});
  }
}

void ModelFiles::read_groups(Importer& importer) {
  const Value root = importer.archive().root();
  const Value shapes = item_or_none(root, "param_shapes");
  if (!shapes.is_sequence()) {
    throw_cannot_run("it has no list of param_shapes, so its flat arrays have no names");
  }
  const std::map<std::string_view, Value> module = by_name(item_or_none(root, "module"));
  std::set<std::string> names;
  job_.groups.resize(shapes.items().size());
  for (size_t group = 0; group < job_.groups.size(); ++group) {
    job_.groups[group].params = read_params(shapes.items()[group], importer.archive().budget());
    for (Param& param : job_.groups[group].params) {
      if (!names.insert(param.name).second) {
        throw_cannot_run("its param_shapes has {} twice", quote(param.name));
      }
      const auto found = find_in_module(module, param.name);
      if (found == module.end()) continue;
      if (const std::optional<PlainTensor> working = torch_save::as_plain_tensor(found->second)) {
        param.working_dtype = working->dtype;
        add_working_copy(importer, param, *working);
      }
    }
  }
}

void ModelFiles::add_working_copy(Importer& importer, const Param& param,
                                  const PlainTensor& tensor) {
  // Stage 3 saves only placeholders, and makes its working weights anew from the masters.
  if (job_.is_stage_3() || tensor.shape != param.shape || tensor.quantization) return;
  Entry weights({.key = "module." + param.name, .dtype = tensor.dtype, .shape = tensor.shape});
  weights.add_chunk(whole_box(tensor.shape), importer.tensor_chunk(tensor));
  builder_.add_working_copy({join_path(path_of(param.name)), std::move(weights)});
}

void ModelFiles::read_module(Importer& importer) {
  const Value root = importer.archive().root();
  const std::map<std::string_view, Value> aliases = by_name(item_or_none(root, "shared_params"));
  std::set<std::string_view> buffers;
  if (const Value names = item_or_none(root, "buffer_names"); names.is_sequence()) {
    for (const Value& name : names.items()) buffers.insert(name.text());
  }
  const std::map<std::string_view, Value> module = by_name(item_or_none(root, "module"));
  std::set<std::string_view> params;
  std::map<Identity, std::string_view> first_names;
  for (const Param& param : job_.frozen) {
    params.insert(param.name);
    if (const auto found = find_in_module(module, param.name); found != module.end()) {
      params.insert(found->first);
    }
  }
  for (const FlatGroup& group : job_.groups) {
    for (const Param& param : group.params) {
      params.insert(param.name);
      const auto found = find_in_module(module, param.name);
      if (found == module.end()) continue;
      params.insert(found->first);
      if (auto identity = identity_of(found->second)) first_names[*identity] = param.name;
    }
  }

  std::vector<std::string> without_data;
  for_each_item(item_or_none(root, "module"), [&](Value key, Value value) {
    const std::string name(key.text());
    importer.archive().budget().spend(name.size());
    module_keys_.push_back(name);
    if (params.contains(name)) return;
    const bool is_buffer = buffers.contains(name);
    const bool is_placeholder = job_.is_stage_3() && !is_buffer && is_empty_tensor(value);
    const auto alias = aliases.find(name);
    const std::optional<Identity> identity = identity_of(value);
    if (identity && first_names.contains(*identity)) {
      // Older versions save no shared_params, so a tie shows only in the shared storage.
      if (alias == aliases.end()) tied_.emplace_back(name, first_names[*identity]);
    } else if (is_placeholder) {
      if (alias == aliases.end() || !params.contains(alias->second.text())) {
        without_data.push_back(join_path(path_of(name)));
      }
    } else if (is_buffer || alias == aliases.end() || is_empty_tensor(value) ||
               !params.contains(alias->second.text())) {
      // Stage 1 has its frozen parameters only here. An empty tensor is kept even if it is listed
      // as an alias, since DeepSpeed takes all empty tensors for tied ones.
      importer.add_whole(path_of(name), value);
      whole_in_module_.insert(name);
    }
  });
  for_each_item(item_or_none(root, "shared_params"), [&](Value tied, Value stored) {
    importer.archive().budget().spend(tied.text().size() + stored.text().size());
    tied_.emplace_back(tied.text(), stored.text());
  });
  if (!without_data.empty()) {
    builder_.report(make_finding(
        Code::no_data, {.file = importer.file().name,
                        .message = "these parameters are not trained, and no rank saved them: " +
                                   summarize_keys(without_data)}));
  }
}

void ModelFiles::add_tied_names() {
  for (const auto& [tied, stored] : tied_) {
    const NestingPath path = path_of(tied);
    const Entry* original = builder_.so_far().find(join_path(path_of(stored)));
    if (original == nullptr || builder_.so_far().find(join_path(path)) != nullptr) continue;
    job_.tied_keys.emplace_back(join_path(path), original->key);
    builder_.add_entry(original->copied_to(join_path(path), path));
  }
}

}  // namespace shardkit::deepspeed
