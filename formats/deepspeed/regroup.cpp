#include <algorithm>

#include "formats/deepspeed/writer.hpp"
#include "formats/torch_save/archive.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Value;

std::vector<PackedGroup> pack_all(const SavedJob& job, Packing packing, int world_size) {
  std::vector<PackedGroup> groups;
  for (const FlatGroup& group : job.groups) {
    groups.emplace_back(unpack_order(group, job.world_size, packing), world_size, packing);
  }
  return groups;
}

bool explains_lengths(const SavedJob& job, Packing packing) {
  const std::vector<PackedGroup> packed = pack_all(job, packing, job.world_size);
  for (size_t i = 0; i < packed.size(); ++i) {
    std::vector<int64_t> gaps = job.groups[i].gaps;
    gaps.resize(job.groups[i].params.size());
    const Share first = packed[i].share(0);
    const int64_t length = job.groups[i].length_on_rank_0;
    if (gaps != packed[i].gaps() ||
        (length != first.length && length != first.length + first.padding)) {
      return false;
    }
  }
  return true;
}

/// Whether a rank's param_slice_mappings lists the parameters in the order that `packed` gives.
bool explains_mappings(const std::vector<PackedGroup>& packed, int rank, Value mappings) {
  if (!mappings.is_sequence() || mappings.items().size() != packed.size()) return true;
  for (size_t group = 0; group < packed.size(); ++group) {
    std::vector<std::string_view> stored;
    for_each_item(mappings.items()[group],
                  [&](Value name, Value /*address*/) { stored.push_back(name.text()); });
    std::vector<std::string_view> expected;
    for (const PackedGroup::Fragment& fragment : packed[group].slice_mapping(rank)) {
      expected.emplace_back(fragment.param->name);
    }
    if (stored != expected) return false;
  }
  return true;
}

/// The packings under which a job would have saved these files.
std::vector<Packing> infer_packings(const SavedJob& job, const Folder& folder) {
  // A version that saves no gaps does not have parameter_alignment either.
  const bool may_be_aligned = std::ranges::all_of(job.groups, [](const FlatGroup& group) {
    return !group.gaps.empty() && group.params[0].working_dtype.has_value();
  });
  std::vector<Packing> packings;
  for (const bool round_robin : {false, true}) {
    for (const bool aligned : {false, true}) {
      const Packing packing{.round_robin = round_robin, .aligned = aligned};
      if ((may_be_aligned || !aligned) && explains_lengths(job, packing)) {
        packings.push_back(packing);
      }
    }
  }
  for (int rank = 0; rank < job.world_size; ++rank) {
    const torch_save::Archive file(folder.open_existing(job.optimizer_file(rank)));
    const Value mappings =
        item_or_none(item_or_none(file.root(), "optimizer_state_dict"), "param_slice_mappings");
    std::erase_if(packings, [&](Packing packing) {
      return !explains_mappings(pack_all(job, packing, job.world_size), rank, mappings);
    });
  }
  return packings;
}

bool same_layout(const PackedGroup& a, const PackedGroup& b) {
  return a.stored_params() == b.stored_params() && a.gaps() == b.gaps();
}

}  // namespace

std::vector<PackedGroup> repack(const SavedJob& job, const Settings& settings, const Folder& folder,
                                int world_size) {
  std::vector<Packing> packings;
  if (settings.is_known || job.has_bf16_optimizer) {
    // BF16_Optimizer heeds neither setting.
    const Packing packing = job.has_bf16_optimizer ? Packing() : settings.packing;
    if (explains_lengths(job, packing)) packings.push_back(packing);
  } else {
    packings = infer_packings(job, folder);
  }
  if (packings.empty()) {
    throw_cannot_run(
        "its partitions are not those that round_robin_gradients and parameter_alignment give");
  }
  std::vector<PackedGroup> groups = pack_all(job, packings[0], world_size);
  for (const Packing other : packings) {
    if (!std::ranges::equal(groups, pack_all(job, other, world_size), same_layout)) {
      throw_cannot_run(
          "the job saved only the path of its ds_config, and the files do not show whether it set "
          "{}, which decides the new layout",
          other.round_robin != packings[0].round_robin ? "round_robin_gradients"
                                                       : "parameter_alignment");
    }
  }
  return groups;
}

std::vector<SubGroup> make_sub_groups(const SavedJob& job, const Settings& settings,
                                      Value param_groups, int world_size) {
  std::vector<SubGroup> sub_groups;
  size_t next_old = 0;
  const pickle::Values& each = param_groups.sequence();
  for (size_t group = 0; group < each.size(); ++group) {
    std::vector<const Param*> params;
    std::vector<size_t> ancestors;
    std::vector<size_t> old_counts;
    for (const Value& number : pickle::get_item(each[group], "params").sequence()) {
      if (next_old == job.groups.size() || number.integer() != static_cast<int64_t>(next_old)) {
        throw_cannot_run("its param_groups do not list the sub-groups in order");
      }
      if (!ancestors.empty() && job.groups[next_old].states != job.groups[ancestors[0]].states) {
        throw_cannot_run("the sub-groups of one group have different optimizer states");
      }
      for (const Param& param : job.groups[next_old].params) params.push_back(&param);
      ancestors.resize(params.size(), next_old);
      old_counts.push_back(job.groups[next_old].params.size());
      ++next_old;
    }
    if (stage_3_sub_groups(params, job.world_size, settings.sub_group_size) != old_counts) {
      throw_cannot_run(
          "its sub-groups are not those that a sub_group_size of {} gives{}",
          settings.sub_group_size,
          settings.is_known ? "" : ", and the job saved only the path of its ds_config");
    }
    auto first = params.begin();
    for (const size_t count : stage_3_sub_groups(params, world_size, settings.sub_group_size)) {
      const auto end = first + static_cast<int64_t>(count);
      sub_groups.push_back({.params = {first, end},
                            .param_group = group,
                            .ancestor = ancestors[first - params.begin()]});
      first = end;
    }
  }
  if (next_old != job.groups.size()) throw_cannot_run("its param_groups leave out a sub-group");
  return sub_groups;
}

}  // namespace shardkit::deepspeed
