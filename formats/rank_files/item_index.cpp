#include <algorithm>
#include <map>

#include "formats/common/index_file.hpp"
#include "formats/pickle/access.hpp"
#include "formats/rank_files/item_index.hpp"
#include "formats/safetensors/safetensors.hpp"
#include "formats/torch_save/sharded.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::rank_files {
namespace {

/// Returns nothing if the names do not follow from the ranks.
std::optional<NamePattern> pattern_of_paths(const std::vector<std::string>& names) {
  NamePattern pattern = NamePattern::of(names.front());
  const NamePattern last = NamePattern::of(names.back());
  if (pattern.skeleton() != last.skeleton()) return std::nullopt;
  for (size_t i = 0; i < pattern.fields.size(); ++i) {
    NameField& field = pattern.fields[i];
    if (field.number() == 0 && last.fields[i].number() == std::ssize(names) - 1) {
      field.role = NameField::Role::rank;
    }
  }
  const bool fits =
      pattern.rank_field() != nullptr && pattern.spell_all({.sizes = {std::ssize(names)}}) == names;
  return fits ? std::optional(pattern) : std::nullopt;
}

FileSeries::Content content_in_layout(pickle::Value layout, const std::string& item) {
  if (layout.is(pickle::Kind::none)) return FileSeries::Content::state_dict;
  const std::string_view type =
      pickle::get_item(pickle::get_item(layout, "serialization_format"), "type").text();
  if (type == "TorchSerialization") return FileSeries::Content::state_dict;
  if (type == "SafetensorsSerialization") return FileSeries::Content::bare_shards;
  throw_cannot_run("the item {} holds tensors in the format {}, which is not supported",
                   quote(item), quote(shorten(type, 60)));
}

/// One tensor as the index describes it.
struct IndexedTensor {
  struct Slice {
    Mesh mesh;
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
  IndexedTensor::Slice slice{
      .mesh = {.sizes = pickle::to_shape(pickle::get_item(mesh, "mesh_shape"))}};
  if (const pickle::Value* names = pickle::find_item(mesh, "mesh_dim_names");
      names != nullptr && names->is_sequence()) {
    for (const pickle::Value& name : pickle::shape_items(*names)) {
      slice.mesh.names.emplace_back(name.text());
    }
  }
  for (const pickle::Value& placement : pickle::shape_items(pickle::get_item(data, "placements"))) {
    slice.placements.push_back(placement_in_index(placement));
  }
  slice.placements = normalize(slice.placements, shape.size());
  const pickle::Values& ranks = pickle::get_item(mesh, "mesh_data").sequence();
  if (!checked_volume(shape) || checked_volume(slice.mesh.sizes) != std::ssize(ranks) ||
      slice.placements.size() != slice.mesh.sizes.size()) {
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
      torch_save::dtensor_boxes(tensor.info.shape, slice.mesh.sizes, slice.placements,
                                slice.mesh.coordinate_of(place.position));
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

bool starts_like_item_index(std::string_view head) {
  return head.find("nested_path_to_metadata") != std::string_view::npos ||
         head.find("rank_to_layout_info") != std::string_view::npos;
}

std::vector<std::pair<pickle::Value, pickle::Value>> pairs_of(pickle::Value dict) {
  const pickle::Values* items = pickle::mapping_items(dict);
  if (items == nullptr) throw_damage("it has {} in place of a dict", pickle::describe_kind(dict));
  std::vector<std::pair<pickle::Value, pickle::Value>> pairs;
  for (size_t i = 0; i + 1 < items->size(); i += 2) {
    pairs.emplace_back((*items)[i], (*items)[i + 1]);
  }
  return pairs;
}

NestingPath parse_item_path(const std::string& item, std::string_view json) {
  require_key_length(json.size());
  const Json steps = parse_json(json);
  NestingPath path{item};
  for (const Json& step : json_array(steps, "a tensor's path")) {
    if (step.is_number_integer()) {
      path.push_back(PathStep::integer_key(step.get<int64_t>()));
    } else {
      path.emplace_back(json_string(step, "a step of a tensor's path"));
    }
  }
  return path;
}

std::string spell_item_path(const NestingPath& path) {
  Json steps = Json::array();
  for (const PathStep& step : std::span(path).subspan(1)) {
    const bool is_number = step.enters_list() || step.kind() == PathStep::Kind::integer_key;
    steps.push_back(is_number ? Json(step.number()) : Json(step.text()));
  }
  return dump_json(steps);
}

ItemIndex::ItemIndex(const Readable& file) : budget_(file.size(), "the index of items") {
  decoded_ = pickle::decode(document_.keep(read_all(file, limits::kIndexBytes)), document_);
  const pickle::Value* version = pickle::find_item(root(), "version");
  if (version == nullptr || !version->is_text("2.0")) {
    const bool has_text = version != nullptr && version->is(pickle::Kind::text);
    throw_cannot_run("torch_checkpointing's metadata of version {} is not supported, only 2.0",
                     has_text ? quote(shorten(version->text(), 20)) : "unknown");
  }
}

int ItemIndex::world_size() const {
  const int64_t ranks = pickle::get_item(root(), "world_size").integer();
  if (ranks < 1 || ranks > limits::kRanks) throw_damage("its world size is {}", ranks);
  return static_cast<int>(ranks);
}

pickle::Value ItemIndex::items() const { return pickle::get_item(root(), "metadata"); }

std::vector<FileSeries> ItemIndex::list_series() {
  std::vector<FileSeries> found;
  for (const auto& [name, item] : pairs_of(items())) {
    require_key_length(name.text().size());
    FileSeries series{.stem = std::string(name.text()), .has_prefix = true};
    budget_.spend(world_size());
    series.names.resize(world_size());
    std::set<std::string> seen;
    for (const auto& [rank, layout] : pairs_of(pickle::get_item(item, "rank_to_layout_info"))) {
      if (rank.integer() < 0 || rank.integer() >= world_size()) {
        throw_damage("the item {} has a file for rank {} of {}", quote(series.stem), rank.integer(),
                     world_size());
      }
      series.content = content_in_layout(layout, series.stem);
      std::string file = layout.is(pickle::Kind::none)
                             ? fmt::format("{}_{}.pt", series.stem, rank.integer())
                             : std::string(pickle::get_item(layout, "file_path").text());
      budget_.spend(file.size());
      // Ranks that hold the same values may share one file.
      if (seen.insert(file).second) series.names[rank.integer()] = std::move(file);
    }
    series.pattern = pattern_of_paths(series.names);
    found.push_back(std::move(series));
  }
  return found;
}

std::vector<Mesh> read_bare_shards(StateDictBuilder& builder, ItemIndex& index,
                                   const FileSeries& series) {
  const IndexedTensors tensors = tensors_of_item(index, series.stem);
  for (int rank = 0; rank < std::ssize(series.names); ++rank) {
    const std::string& name = series.names[rank];
    if (name.empty()) continue;
    read_index_file(builder, {.name = name, .key_prefix = series.stem + "."},
                    [&](const std::shared_ptr<const Readable>& content) {
                      add_bare_file(builder, tensors, series.stem,
                                    {.name = name, .content = content}, rank);
                    });
  }
  std::vector<Mesh> meshes;
  for (const auto& [key, tensor] : tensors) meshes.push_back(tensor.slices[0].mesh);
  return meshes;
}

}  // namespace shardkit::rank_files
