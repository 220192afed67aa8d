#include "formats/rank_files/rewriter.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/rank_files/item_index.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

using pickle::Kind;
using pickle::Value;

class ItemIndexEditor {
 public:
  ItemIndexEditor(const WriteJob& job, const Rewriter& rewriter, ItemIndex& index)
      : job_(job), rewriter_(rewriter), index_(index), document_(index.document()) {
    everywhere_.job.sizes = {job.layout.world_size};
    everywhere_.axes = {0};
  }

  Value run() {
    const Value items = document_.make(Kind::dict);
    for (const auto& pair : pairs_of(index_.items())) {
      const auto series = std::ranges::find_if(
          rewriter_.written_series(),
          [&](const FileSeries* one) { return one->stem == pair.first.text(); });
      if (series == rewriter_.written_series().end()) continue;
      items.items().insert(items.items().end(), {pair.first, edit_item(pair.second, **series)});
    }
    return with(index_.root(),
                {{"world_size", pickle::integer(job_.layout.world_size)}, {"metadata", items}});
  }

 private:
  /// A copy of a dict with other values under keys that it has.
  Value with(Value dict, std::initializer_list<std::pair<std::string_view, Value>> changes) {
    const Value copy = document_.copy(dict);
    for (const auto& [key, value] : changes) {
      Value* found = pickle::find_item(copy, key);
      if (found == nullptr) throw_damage("it has no {}", quote(key));
      *found = value;
    }
    return copy;
  }

  Value edit_item(Value item, const FileSeries& series) {
    const Value first_layout = pairs_of(pickle::get_item(item, "rank_to_layout_info")).at(0).second;
    const Value layouts = document_.make(Kind::dict);
    for (int rank = 0; rank < job_.layout.world_size; ++rank) {
      Value layout = first_layout;
      if (!layout.is(Kind::none)) {
        const std::string name = series.pattern.value().spell(everywhere_.job, rank);
        layout = with(layout, {{"file_path", document_.text(name)}});
      }
      layouts.items().insert(layouts.items().end(), {pickle::integer(rank), layout});
    }

    const Value tensors = document_.make(Kind::dict);
    for (const auto& [path, groups] : pairs_of(pickle::get_item(item, "nested_path_to_metadata"))) {
      const Entry* entry =
          rewriter_.entry_stored_as(join_path(parse_item_path(series.stem, path.text())));
      if (entry == nullptr) continue;
      const bool is_renamed = entry->key != entry->stored_key();
      tensors.items().push_back(is_renamed ? document_.text(spell_item_path(entry->unpack_path()))
                                           : path);
      tensors.items().push_back(groups_for(*entry, groups.sequence(1)[0]));
    }
    return with(item, {{"nested_path_to_metadata", tensors}, {"rank_to_layout_info", layouts}});
  }

  /// The ranks of each slice of the job that has the mesh's axes. All tensors share these tuples.
  const pickle::Values& slices_of(const NewMesh& mesh) {
    pickle::Values& slices = slices_[&mesh];
    if (!slices.empty()) return slices;
    for (int rank = 0; rank < job_.layout.world_size; ++rank) {
      if (mesh.coordinate_of(rank) != Shape(mesh.axes.size(), 0)) continue;
      slices.push_back(document_.integers(Kind::tuple, peers_of(mesh.job, rank, mesh.axes)));
    }
    return slices;
  }

  Value placement_value(const Placement& placement) {
    std::string_view type = placement.dim ? "Shard" : "Replicate";
    if (placement.split_factor > 1) type = "StridedShard";
    pickle::Values items{document_.text("type"), document_.text(type)};
    if (placement.dim) {
      items.insert(items.end(), {document_.text("dim"), pickle::integer(*placement.dim)});
    }
    if (placement.split_factor > 1) {
      items.insert(items.end(),
                   {document_.text("split_factor"), pickle::integer(placement.split_factor)});
    }
    return document_.make(Kind::dict, std::move(items));
  }

  Value groups_for(const Entry& entry, Value old_group) {
    const Value sharding = pickle::get_item(old_group, "sharding_metadata");
    const std::string_view type = pickle::get_item(sharding, "type").text();
    if (type != "DTensorShardingMetadata") {
      throw_cannot_retarget(entry.key, "it is sharded as " + quote(shorten(type, 60)));
    }
    // A plain tensor is replicated on an unnamed mesh of all ranks.
    const NewDistribution plain{&everywhere_, {Placement()}};
    const NewDistribution* of_dtensor = rewriter_.distribution_of(entry);
    const NewDistribution& distribution = of_dtensor != nullptr ? *of_dtensor : plain;
    const Mesh axes = distribution.mesh->own_axes();

    const Value placements = document_.make(Kind::list);
    for (const Placement& placement : distribution.placements) {
      placements.items().push_back(placement_value(placement));
    }
    const Value names = axes.names.empty() ? Value() : document_.make(Kind::tuple);
    for (const std::string& name : axes.names) names.items().push_back(document_.text(name));
    Value data = with(pickle::get_item(sharding, "data"), {{"placements", placements}});
    if (job_.dtype(entry) != entry.dtype) {
      const std::string dtype = fmt::format("torch.{}", dtype_name(job_.dtype(entry)));
      data = with(data, {{"dtype", document_.text(dtype)}});
    }
    const Value mesh = with(
        pickle::get_item(data, "mesh_spec"),
        {{"mesh_shape", document_.integers(Kind::tuple, axes.sizes)}, {"mesh_dim_names", names}});

    const Value groups = document_.make(Kind::list);
    for (const Value& ranks : slices_of(*distribution.mesh)) {
      const Value of_slice = with(data, {{"mesh_spec", with(mesh, {{"mesh_data", ranks}})}});
      groups.items().push_back(
          with(old_group,
               {{"sharding_metadata", with(sharding, {{"data", of_slice}})}, {"ranks", ranks}}));
    }
    return groups;
  }

  const WriteJob& job_;
  const Rewriter& rewriter_;
  ItemIndex& index_;
  pickle::Document& document_;
  NewMesh everywhere_;
  std::map<const NewMesh*, pickle::Values> slices_;
};

}  // namespace

std::string item_index_for(const WriteJob& job, const Rewriter& rewriter) {
  try {
    ItemIndex index(*job.state_dict().origin().folder.open_existing(kItemIndexFile));
    WorkBudget budget(limits::kIndexBytes / 64, "the index of items");
    return pickle::encode(ItemIndexEditor(job, rewriter, index).run(), budget);
  } catch (const Fault& fault) {
    throw DamagedError({make_finding(fault.code_or(Code::bad_metadata),
                                     {.file = kItemIndexFile, .message = fault.what()})});
  }
}

}  // namespace shardkit::rank_files
