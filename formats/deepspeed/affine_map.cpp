#include "formats/deepspeed/affine_map.hpp"

#include "formats/deepspeed/saved_job.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr int64_t kAffineMapVersion = 1;

/// AutoTP's patterns each match one name, as `^model\.norm\.weight$` does.
std::map<std::string, Value> by_matched_name(Value by_pattern) {
  std::map<std::string, Value> items;
  for_each_item(by_pattern, [&](Value pattern, Value value) {
    const std::string_view text = pattern.text();
    if (!text.starts_with('^') || !text.ends_with('$')) return;
    std::string name;
    for (size_t i = 1; i + 1 < text.size(); ++i) name += text[i] == '\\' ? text[++i] : text[i];
    items[name] = value;
  });
  return items;
}

/// Where a block starts in a row-major tensor of `shape`. `place` is its offset and its strides.
Shape start_of_block(Value place, const Shape& sizes, const Shape& shape) {
  const int64_t offset = place.sequence(2)[0].integer();
  const Shape strides = pickle::to_shape(place.items()[1]);
  const Shape row_major = row_major_strides(shape);
  bool is_box = sizes.size() == shape.size() && strides.size() == shape.size() && offset >= 0 &&
                offset < volume(shape);
  for (size_t dim = 0; is_box && dim < shape.size(); ++dim) {
    is_box = sizes[dim] == 1 || strides[dim] == row_major[dim];
  }
  if (is_box) {
    Shape start = position_in(whole_box(shape), offset);
    if (within_bounds(Box{start, sizes}, shape)) return start;
  }
  throw_invalid("a block of it is no box of {}", format_shape(shape));
}

void add_blocks_of_rank(Value of_rank, size_t rank, const Entry& share, JoinedEntry& joined) {
  const Shape shape = pickle::to_shape(pickle::get_item(of_rank, "shard_shape"));
  if (!share.is_tensor || shape != share.shape) {
    throw_invalid("it gives rank {} the shape {}, and that rank saved {}", rank,
                  format_shape(shape), describe_entry(share));
  }
  for (const Value block : pickle::get_item(of_rank, "pieces").sequence()) {
    const Shape sizes = pickle::to_shape(pickle::get_item(block, "shape"));
    if (checked_volume(sizes) == 0) continue;
    if (pickle::find_item(block, "scale") != nullptr) throw_invalid("it scales the ranks' values");
    joined.blocks.push_back(
        {.piece = rank,
         .source = &share,
         .from = {start_of_block(pickle::get_item(block, "dest"), sizes, shape), sizes},
         .to = start_of_block(pickle::get_item(block, "source"), sizes, joined.shape)});
  }
}

void place_by_map(Value map, std::span<const Entry* const> shares, JoinedEntry& joined) {
  joined.shape = pickle::to_shape(pickle::get_item(map, "logical_shape"));
  if (!checked_volume(joined.shape)) throw_invalid("its shape is {}", format_shape(joined.shape));
  for_each_item(pickle::get_item(map, "ranks"), [&](Value number, Value of_rank) {
    const auto rank = static_cast<size_t>(number.integer());
    if (rank >= shares.size()) throw_invalid("it has a rank {}", number.integer());
    add_blocks_of_rank(of_rank, rank, *shares[rank], joined);
  });
  if (!joined.blocks.empty()) return;
  if (shares[0]->shape != joined.shape) throw_invalid("it has no blocks");
  joined.blocks.push_back(whole_block(0, *shares[0]));
}

}  // namespace

AffineMaps::AffineMaps(Value root) {
  const Value info = item_or_none(root, "universal_checkpoint_info");
  const Value maps = item_or_none(info, "affine_map");
  if (maps.is(Kind::none)) {
    throw_cannot_run(
        "the files do not say how each tensor was cut, as those of AutoTP do since it saves an "
        "affine_map");
  }
  const int64_t version = pickle::get_item(maps, "version").integer();
  if (version != kAffineMapVersion) {
    throw_cannot_run("their affine_map is of version {}, and this shardkit reads version {}",
                     version, kAffineMapVersion);
  }
  maps_ = by_matched_name(pickle::get_item(maps, "params"));
  reasons_ = by_matched_name(item_or_none(info, "autotp_unsupported_parameter_patterns"));
}

void AffineMaps::place(const std::string& parameter, std::span<const Entry* const> shares,
                       JoinedEntry& joined) const {
  const auto map = maps_.find(parameter);
  if (map == maps_.end()) {
    const auto reason = reasons_.find(parameter);
    throw_cannot_run("the files do not say how {} was cut{}", quote(parameter),
                     reason != reasons_.end() ? ": " + printable(reason->second.text()) : "");
  }
  try {
    place_by_map(map->second, shares, joined);
  } catch (const Fault& fault) {
    throw_cannot_run("the affine_map of {} cannot be followed: {}", quote(parameter), fault.what());
  }
}

}  // namespace shardkit::deepspeed
