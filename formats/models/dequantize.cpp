#include "formats/models/dequantize.hpp"

#include <set>

#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/computed.hpp"
#include "shardkit/types.hpp"

namespace shardkit::models {
namespace {

constexpr std::string_view kScalesOfBlocks = "_scale_inv";
constexpr std::string_view kPackedBlocks = "_blocks";
constexpr std::string_view kPackedScales = "_scales";

/// The entry that holds the scales of `entry`; null unless that is block-scaled fp8 or MXFP4.
const Entry* scales_of(const StateDict& source, const Entry& entry) {
  if (!entry.is_tensor || element_bytes(entry.dtype) != 1) return nullptr;
  if (entry.dtype != DType::uint8) return source.find(entry.key + std::string(kScalesOfBlocks));
  if (!entry.key.ends_with(kPackedBlocks)) return nullptr;
  return source.find(entry.key.substr(0, entry.key.size() - kPackedBlocks.size()) +
                     std::string(kPackedScales));
}

DType dtype_in(const Json& config) {
  for (const char* name : {"dtype", "torch_dtype"}) {
    if (!config.contains(name) || !config[name].is_string()) continue;
    const std::optional<DType> named = find_dtype(config[name].get<std::string>());
    if (named && is_castable(*named)) return *named;
  }
  return DType::bfloat16;
}

Shape block_in(const Json& config, const Entry& weights) {
  try {
    return json_counts(json_member(json_member(config, "quantization_config"), "weight_block_size"),
                       "weight_block_size");
  } catch (const Fault&) {
    throw_cannot_run(
        "{} has scales, and the config has no quantization_config.weight_block_size for them",
        quote(weights.key));
  }
}

/// Dequantizes an MXFP4 weight, whose packed form has the last two dims swapped.
Entry unpack(StateDictBuilder& builder, const Entry& blocks, const Entry& scales, DType dtype) {
  const Entry stored = dequantized_mxfp4(builder, blocks, scales, dtype);
  const size_t ndim = stored.shape.size();
  if (ndim < 2) throw_cannot_run("{} is no matrix", quote(blocks.key));
  Shape shape = stored.shape;
  Chunk chunk = stored.chunks()[0];
  View view = builder.so_far().own_view(chunk);
  std::swap(shape[ndim - 2], shape[ndim - 1]);
  std::swap(view.strides[ndim - 2], view.strides[ndim - 1]);
  chunk.view = builder.add_view(std::move(view));
  const std::string key = blocks.key.substr(0, blocks.key.size() - kPackedBlocks.size());
  Entry transposed({.key = key, .dtype = dtype, .shape = shape});
  transposed.add_chunk(whole_box(shape), chunk);
  return transposed;
}

}  // namespace

void require_scales_with_weights(const StateDict& selected, const StateDict& stored) {
  for (const Entry& entry : selected.entries()) {
    const Entry* scales = scales_of(stored, entry);
    if (scales == nullptr || scales_of(selected, entry) != nullptr) continue;
    throw_cannot_run("{} means nothing without its scales, {}, which were left out",
                     quote(entry.key), quote(scales->key));
  }
}

void require_dequantized(const StateDict& mapped, const Json& config) {
  if (!config.contains("quantization_config")) return;
  for (const Entry& entry : mapped.entries()) {
    if (is_castable(entry.dtype) && element_bytes(entry.dtype) > 1) continue;
    throw_cannot_run(
        "{} is {}, and of the kinds of quantization only block-scaled fp8 and MXFP4 are undone",
        quote(entry.key), dtype_name(entry.dtype));
  }
}

std::optional<StateDict> dequantize(const StateDict& source, const Json& config,
                                    std::optional<DType> dtype) {
  std::set<const Entry*> all_scales;
  for (const Entry& entry : source.entries()) {
    if (const Entry* scales = scales_of(source, entry)) all_scales.insert(scales);
  }
  if (all_scales.empty()) return std::nullopt;
  if (!dtype) dtype = dtype_in(config);

  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  for (const IndexFinding& found : source.findings()) builder.report(found.finding, {});
  for (const Entry& entry : source.entries()) {
    if (all_scales.contains(&entry)) continue;
    const Entry* scales = scales_of(source, entry);
    if (scales == nullptr) {
      builder.add_entry(entry);
    } else if (entry.dtype == DType::uint8) {
      builder.add_entry(unpack(builder, entry, *scales, *dtype));
    } else {
      builder.add_entry(
          dequantized_blocks(builder, entry, *scales, block_in(config, entry), *dtype));
    }
  }
  return std::move(builder).finish();
}

}  // namespace shardkit::models
