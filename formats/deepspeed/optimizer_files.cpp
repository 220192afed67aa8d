#include "formats/deepspeed/writer.hpp"

#include <algorithm>

#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::get_item;
using pickle::Kind;
using pickle::Value;
using torch_save::Stretch;

Value partition_of_group(const EditedFile& file, Value old, const PackedGroup& group,
                         const std::string& state, bool keeps_padding) {
  std::vector<Stretch> stretches;
  for (const PackedGroup::Fragment& fragment : group.contents(file.rank)) {
    stretches.push_back(
        {.entry = fragment.param != nullptr ? &file.entry(*fragment.param, state) : nullptr,
         .begin = fragment.begin,
         .length = fragment.length});
  }
  if (keeps_padding) stretches.push_back({.length = group.share(file.rank).padding});
  return file.flat_like(old, std::move(stretches));
}

Value slice_mapping(const EditedFile& file, const PackedGroup& group) {
  pickle::Document& document = file.archive.document();
  const Value type = document.make(
      Kind::global, {document.text(file.job.fragment_module), document.text("fragment_address")});
  pickle::Values items;
  for (const PackedGroup::Fragment& fragment : group.slice_mapping(file.rank)) {
    const Value fields =
        document.make(Kind::dict, {document.text("numel"), pickle::integer(fragment.length),
                                   document.text("start"), pickle::integer(fragment.start)});
    items.push_back(document.text(fragment.param->name));
    items.push_back(document.make(Kind::instance, {type, document.make(Kind::tuple), fields}));
  }
  return ordered_dict(document, std::move(items));
}

/// BF16_Optimizer gives all of a group's padding to the last rank, whether or not it fits there.
int64_t recorded_padding(const EditedFile& file, const PackedGroup& group) {
  if (!file.job.has_bf16_optimizer) return group.share(file.rank).padding;
  return file.rank == file.world_size - 1 ? group.padding() : 0;
}

/// A copy of a state's value for one sub-group alone. Two that shared a step count would each add
/// to it.
Value unshared_copy(const EditedFile& file, Value value) {
  const std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(value);
  if (!tensor || volume(tensor->shape) != 1) return value;
  const int64_t width = element_bytes(tensor->dtype);
  const ByteRange storage = file.archive.storage(tensor->storage).bytes;
  require_view_fits(tensor->view, tensor->shape, tensor->dtype, storage.length);
  return file.archives.literal_tensor(
      file.archive.document(), *tensor,
      file.archive.content()->read({storage.offset + tensor->view.offset * width, width}));
}

}  // namespace

const Entry& EditedFile::entry(const Param& param, const std::string& state) const {
  return source.entry(join_path(path_of(param.name, state)));
}

Value EditedFile::flat_like(Value old, std::vector<Stretch> stretches) const {
  torch_save::PlainTensor like = require_tensor(old);
  for (const Stretch& stretch : stretches) {
    if (stretch.entry != nullptr && stretch.entry->dtype != like.dtype) {
      throw_cannot_run("{} would lie in an array of another dtype", quote(stretch.entry->key));
    }
  }
  return archives.flat_tensor(archive.document(), std::move(stretches), std::move(like));
}

Value EditedFile::stage_3_partition(Value old, std::span<const Param* const> params,
                                    const std::string& state) const {
  std::vector<Stretch> stretches;
  for (const Param* param : params) {
    const Share share = stage_3_share(param->size(), world_size, rank);
    stretches.push_back({&entry(*param, state), share.begin, share.length});
    stretches.push_back({.length = share.padding});
  }
  return flat_like(old, std::move(stretches));
}

void edit_optimizer_file(const EditedFile& file, std::span<const PackedGroup> groups) {
  pickle::Document& document = file.archive.document();
  const Value zero = get_item(file.archive.root(), "optimizer_state_dict");
  pickle::Values& masters =
      get_item(zero, "single_partition_of_fp32_groups").sequence(groups.size());
  const pickle::Values states =
      states_by_group(item_or_none(zero, "base_optimizer_state"), groups.size());
  std::vector<int64_t> paddings;
  pickle::Values gaps;
  pickle::Values mappings;
  for (size_t number = 0; number < groups.size(); ++number) {
    const PackedGroup& group = groups[number];
    masters[number] = partition_of_group(file, masters[number], group, /*state=*/"",
                                         /*keeps_padding=*/file.job.has_bf16_optimizer);
    for (const std::string& state : file.job.groups[number].states) {
      replace_item(states[number], state,
                   partition_of_group(file, get_item(states[number], state), group, state,
                                      /*keeps_padding=*/true));
    }
    paddings.push_back(recorded_padding(file, group));
    gaps.push_back(document.integers(Kind::list, group.gaps()));
    mappings.push_back(slice_mapping(file, group));
  }
  const bool counts_by_group = get_item(zero, "partition_count").is_sequence();
  replace_item(zero, "partition_count",
               counts_by_group ? document.integers(Kind::list, std::vector<int64_t>(
                                                                   groups.size(), file.world_size))
                               : pickle::integer(file.world_size));
  replace_item(zero, "group_paddings", document.integers(Kind::list, paddings));
  replace_item(zero, "param_alignment_paddings", document.make(Kind::list, std::move(gaps)));
  if (!file.job.fragment_module.empty()) {
    replace_item(zero, "param_slice_mappings", document.make(Kind::list, std::move(mappings)));
  }
}

void edit_optimizer_file(const EditedFile& file, std::span<const SubGroup> sub_groups) {
  pickle::Document& document = file.archive.document();
  const Value zero = get_item(file.archive.root(), "optimizer_state_dict");
  const Value inner = get_item(zero, "optimizer_state_dict");
  const size_t old_count = file.job.groups.size();
  const pickle::Values& old_masters = get_item(zero, "fp32_flat_groups").sequence(old_count);
  const pickle::Values old_states = states_by_group(inner, old_count);
  const pickle::Values& param_groups = get_item(inner, "param_groups").sequence();

  pickle::Values masters;
  pickle::Values states;
  std::vector<std::vector<int64_t>> members(param_groups.size());
  for (const SubGroup& sub_group : sub_groups) {
    const int64_t number = std::ssize(masters);
    members.at(sub_group.param_group).push_back(number);
    masters.push_back(
        file.stage_3_partition(old_masters[sub_group.ancestor], sub_group.params, /*state=*/""));
    if (old_states[sub_group.ancestor].is(Kind::none)) continue;
    const std::vector<std::string>& arrays = file.job.groups[sub_group.ancestor].states;
    pickle::Values state;
    for_each_item(old_states[sub_group.ancestor], [&](Value name, Value old) {
      const auto array = std::ranges::find(arrays, name.text());
      state.push_back(name);
      state.push_back(array != arrays.end() ? file.stage_3_partition(old, sub_group.params, *array)
                                            : unshared_copy(file, old));
    });
    states.push_back(pickle::integer(number));
    states.push_back(document.make(Kind::dict, std::move(state)));
  }
  for (size_t group = 0; group < members.size(); ++group) {
    replace_item(param_groups[group], "params", document.integers(Kind::list, members[group]));
  }
  replace_item(inner, "state", document.make(Kind::dict, std::move(states)));
  replace_item(zero, "fp32_flat_groups", document.make(Kind::list, std::move(masters)));
  replace_item(zero, "partition_count", pickle::integer(file.world_size));
}

}  // namespace shardkit::deepspeed
