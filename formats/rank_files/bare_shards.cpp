#include "formats/rank_files/bare_shards.hpp"

#include <algorithm>
#include <map>

#include "formats/common/index_file.hpp"
#include "formats/pickle/access.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

/// One tensor as the index describes it.
struct IndexedTensor {
  struct Slice {
    Shape mesh_sizes;
    std::vector<Placement> placements;
  };
  struct Place {
    size_t slice = 0;
    int position = 0;  ///< In that slice's mesh.
  };

  NestingPath path;
  EntryInfo info;
  std::vector<Slice> slices;
  std::map<int64_t, Place> by_rank;
};

Placement placement_in_index(pickle::Value value) {
  const std::string_view type = pickle::get_item(value, "type").text();
  if (type == "Replicate") return {};
  if (type != "Shard" && type != "StridedShard") {
    throw_cannot_run("a tensor with the placement {} is not supported", quote(shorten(type, 60)));
  }
  Placement placement{.dim = pickle::get_item(value, "dim").integer()};
  if (type == "StridedShard") {
    placement.split_factor = pickle::get_item(value, "split_factor").integer();
  }
  if (placement.split_factor < 1 || placement.split_factor > limits::kRanks) {
    throw_damage("it has the placement {}", to_string(placement));
  }
  return placement;
}

void add_slice(IndexedTensor& tensor, pickle::Value sharding, WorkBudget& budget) {
  const std::string_view type = pickle::get_item(sharding, "type").text();
  if (type != "DTensorShardingMetadata") {
    throw_cannot_run("{} is sharded as {}, which is not supported", quote(tensor.info.key),
                     quote(shorten(type, 60)));
  }
  const pickle::Value data = pickle::get_item(sharding, "data");
  const std::string_view dtype = pickle::get_item(data, "dtype").text();
  const std::optional<DType> known = find_dtype(dtype.substr(dtype.find('.') + 1));
  if (!known) throw_cannot_run("the dtype {} is not supported", quote(shorten(dtype, 60)));
  const Shape shape = pickle::to_shape(pickle::get_item(data, "global_shape"));
  if (!tensor.slices.empty() && (shape != tensor.info.shape || known != tensor.info.dtype)) {
    throw_damage("its ranks disagree on the shape or dtype of {}", quote(tensor.info.key));
  }
  tensor.info.dtype = *known;
  tensor.info.shape = shape;

  const pickle::Value mesh = pickle::get_item(data, "mesh_spec");
  IndexedTensor::Slice slice{.mesh_sizes = pickle::to_shape(pickle::get_item(mesh, "mesh_shape"))};
  for (const pickle::Value& placement : pickle::shape_items(pickle::get_item(data, "placements"))) {
    slice.placements.push_back(placement_in_index(placement));
  }
  slice.placements = normalize(slice.placements, shape.size());
  const std::vector<pickle::Value>& ranks = pickle::get_item(mesh, "mesh_data").sequence();
  if (!checked_volume(shape) || checked_volume(slice.mesh_sizes) != std::ssize(ranks) ||
      slice.placements.size() != slice.mesh_sizes.size()) {
    throw_damage("the shape, mesh and placements of {} do not agree", quote(tensor.info.key));
  }
  budget.spend(ranks.size() + 1);
  for (int position = 0; position < std::ssize(ranks); ++position) {
    tensor.by_rank[ranks[position].integer()] = {tensor.slices.size(), position};
  }
  tensor.slices.push_back(std::move(slice));
}

using IndexedTensors = std::map<std::string, IndexedTensor>;

IndexedTensors tensors_of_item(ItemIndex& index, const std::string& item) {
  IndexedTensors tensors;
  const pickle::Value paths =
      pickle::get_item(pickle::get_item(index.items(), item), "nested_path_to_metadata");
  for (const auto& [path, groups] : pairs_of(paths)) {
    IndexedTensor tensor{.path = parse_item_path(item, path.text())};
    const std::string key = join_path(tensor.path);
    tensor.info.key = key;
    for (const pickle::Value& group : groups.sequence(1)) {
      add_slice(tensor, pickle::get_item(group, "sharding_metadata"), index.budget());
    }
    if (!tensors.emplace(key, std::move(tensor)).second) {
      throw_cannot_run("two values flatten to the key {}", quote(key));
    }
  }
  return tensors;
}

void add_bare_shard(StateDictBuilder& builder, const IndexedTensor& tensor,
                    const safetensors::StoredTensor& stored, int rank, uint32_t file) {
  const IndexedTensor::Place& place = tensor.by_rank.at(rank);
  const IndexedTensor::Slice& slice = tensor.slices[place.slice];
  const std::vector<Box> boxes =
      torch_save::dtensor_boxes(tensor.info.shape, slice.mesh_sizes, slice.placements,
                                Mesh{.sizes = slice.mesh_sizes}.coordinate_of(place.position));
  if (boxes.size() > 1) {
    throw_cannot_run("a DTensor whose strided shard is not contiguous is not supported");
  }
  const Box& box = boxes[0];
  const std::string name = builder.so_far().file(file).name;
  const size_t position = builder.declare(
      Entry(tensor.info, tensor.path, {.split_dim = only_sharded_dim(slice.placements)}), name);
  if (volume(box.sizes) == 0 && volume(stored.shape) == 0) return;
  if (stored.dtype != tensor.info.dtype || stored.shape != box.sizes) {
    builder.report(make_finding(
        Code::record_mismatch,
        {.key = tensor.info.key,
         .file = name,
         .message = fmt::format("its shard is {}, but should be {} {}", describe_entry(stored),
                                dtype_name(tensor.info.dtype), format_shape(box.sizes))}));
    return;
  }
  builder.add_chunk(
      position, box,
      {.rank = rank,
       .record = builder.add_record({.stored = stored.bytes, .file = file, .bare = true}),
       .view = builder.add_view({.strides = row_major_strides(box.sizes)})});
}

void add_bare_file(StateDictBuilder& builder, const IndexedTensors& tensors,
                   const std::string& item, const DataFile& file, int rank) {
  const safetensors::Header header = safetensors::read_header(*file.content, 0);
  if (header.end < file.content->size()) {
    throw_damage(Code::bad_record, "{} follow its last tensor",
                 count_of(file.content->size() - header.end, "byte"));
  }
  const uint32_t number = builder.add_file(file);
  std::set<std::string> found;
  for (const safetensors::StoredTensor& stored : header.tensors) {
    const auto tensor = tensors.find(item + "." + stored.key);
    if (tensor == tensors.end() || !tensor->second.by_rank.contains(rank)) {
      throw_cannot_run("{} does not say which part of {} this rank holds", kItemIndexFile,
                       quote(stored.key));
    }
    found.insert(tensor->first);
    add_bare_shard(builder, tensor->second, stored, rank, number);
  }
  for (const auto& [key, tensor] : tensors) {
    if (found.contains(key) || !tensor.by_rank.contains(rank)) continue;
    builder.report(make_finding(
        Code::missing_storage,
        {.key = key,
         .file = file.name,
         .message =
             fmt::format("{} lists it for this rank, and the file lacks it", kItemIndexFile)}));
  }
}

}  // namespace

void read_bare_shards(StateDictBuilder& builder, ItemIndex& index, const Family& family) {
  const IndexedTensors tensors = tensors_of_item(index, family.stem);
  for (int rank = 0; rank < std::ssize(family.names); ++rank) {
    const std::string& name = family.names[rank];
    if (name.empty()) continue;
    read_index_file(builder, {.name = name, .key_prefix = family.stem + "."},
                    [&](const std::shared_ptr<const Readable>& content) {
                      add_bare_file(builder, tensors, family.stem,
                                    {.name = name, .content = content}, rank);
                    });
  }
}

}  // namespace shardkit::rank_files
