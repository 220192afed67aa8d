#include "formats/models/dequantize.hpp"

#include <algorithm>
#include <set>

#include "formats/models/expression.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/numeric/dtype.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/computed.hpp"
#include "shardkit/types.hpp"

namespace shardkit::models {
namespace {

/// Despite its name, this is the factor that the weights are multiplied by, as the next one is.
constexpr std::string_view kInverseScales = "_scale_inv";
constexpr std::string_view kPlainScales = "_scale";
constexpr std::string_view kPackedBlocks = "_blocks";
constexpr std::string_view kPackedScales = "_scales";

/// The entry that holds the scales of `entry`; null unless that is fp8 or MXFP4.
const Entry* scales_of(const StateDict& source, const Entry& entry) {
  if (!entry.is_tensor || element_bytes(entry.dtype) != 1) return nullptr;
  if (entry.dtype != DType::uint8) {
    const Entry* inverse = source.find(entry.key + std::string(kInverseScales));
    if (inverse != nullptr || !is_floating(entry.dtype)) return inverse;
    return source.find(entry.key + std::string(kPlainScales));
  }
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

/// The block sizes that the config states, in transformers' way or in that of compressed-tensors.
std::set<Shape> stated_blocks(const Json& config) {
  Json section = member_at(config, "config.quantization_config");
  if (section.is_null()) section = member_at(config, "config.compression_config");
  std::set<Shape> blocks;
  const auto add = [&](const Json& sizes) {
    if (!sizes.is_array() || !std::ranges::all_of(sizes, &Json::is_number_unsigned)) return;
    blocks.insert(json_counts(sizes, "a block size"));
  };
  add(member_at(section, "section.weight_block_size"));
  for (const Json& group : member_at(section, "section.config_groups")) {
    add(member_at(group, "group.weights.block_structure"));
  }
  return blocks;
}

Shape block_in(const Json& config, const Entry& weights) {
  const std::set<Shape> blocks = stated_blocks(config);
  if (blocks.size() == 1) return *blocks.begin();
  throw_cannot_run(
      "{} has scales, and the config has no single block size for them, as "
      "quantization_config.weight_block_size or a group's block_structure",
      quote(weights.key));
}

/// The block that the shape of the scales proves: a whole matrix, a row, or the 32 elements of a
/// row that share an exponent in MXFP8. Other shapes fit several sizes, since a last block may be
/// partial.
std::optional<Shape> block_shown_by(const Entry& weights, const Entry& scales) {
  constexpr int64_t kMxBlock = 32;
  const size_t ndim = weights.shape.size();
  if (ndim < 2 || !scales.is_tensor) return std::nullopt;
  const Shape matrix{weights.shape[ndim - 2], weights.shape[ndim - 1]};
  if (volume(scales.shape) == volume(Dims(weights.shape).first(ndim - 2))) return matrix;
  if (scales.shape.size() != ndim || scales.shape[ndim - 2] != matrix[0]) return std::nullopt;
  if (scales.shape.back() == 1) return Shape{1, matrix[1]};
  if (element_bytes(scales.dtype) == 1 && scales.shape.back() * kMxBlock == matrix[1]) {
    return Shape{1, kMxBlock};
  }
  return std::nullopt;
}

Entry rescale_fp8(StateDictBuilder& builder, const Entry& weights, Entry scales, const Json& config,
                  DType dtype) {
  if (scales.is_tensor && weights.shape.size() == 2 && scales.shape == Shape{weights.shape[0]}) {
    scales = reshaped(builder, std::move(scales), {weights.shape[0], 1});
  }
  const std::optional<Shape> block = block_shown_by(weights, scales);
  if (block && scales.shape.size() != weights.shape.size()) {
    Shape one_each(weights.shape.begin(), weights.shape.end() - 2);
    one_each.insert(one_each.end(), {1, 1});
    scales = reshaped(builder, std::move(scales), std::move(one_each));
  }
  return dequantized_blocks(builder, weights, std::move(scales),
                            block ? *block : block_in(config, weights), dtype);
}

/// The keys that may hold the scale of a quantized weight's inputs, which a plain weight has no use
/// for.
std::vector<std::string> keys_of_input_scales(const Entry& weights) {
  const std::string module = weights.key.substr(0, weights.key.rfind('.') + 1);
  return {module + "activation_scale", module + "input_scale", weights.key + "_activation_scale"};
}

/// AWQ and SmoothQuant move a factor from each column of a weight to its input.
void require_unsmoothed(const StateDict& source, const Entry& weights) {
  const std::string key = weights.key.substr(0, weights.key.rfind('.') + 1) + "pre_quant_scale";
  if (source.find(key) == nullptr) return;
  throw_cannot_run(
      "{} scales the inputs of {}, which a plain model cannot do; start from the model as it was "
      "before it was quantized",
      quote(key), quote(weights.key));
}

/// The scales of a quantized attention cache, which are single numbers in the weight's module or in
/// the one around it.
std::vector<const Entry*> cache_scales_near(const StateDict& source, const Entry& weights) {
  std::vector<const Entry*> found;
  const std::string module = weights.key.substr(0, weights.key.rfind('.'));
  for (const std::string& prefix : {module + ".", module.substr(0, module.rfind('.') + 1)}) {
    for (const char* name : {"k_scale", "v_scale", "kv_scale"}) {
      const Entry* scale = source.find(prefix + name);
      if (scale != nullptr && scale->is_tensor && volume(scale->shape) == 1) found.push_back(scale);
    }
  }
  return found;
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
  if (!config.contains("quantization_config") && !config.contains("compression_config")) return;
  for (const Entry& entry : mapped.entries()) {
    if (is_castable(entry.dtype) && element_bytes(entry.dtype) > 1) continue;
    throw_cannot_run(
        "{} is {}, and of the kinds of quantization only fp8 with scales and MXFP4 are undone",
        quote(entry.key), dtype_name(entry.dtype));
  }
}

std::optional<StateDict> dequantize(const StateDict& source, const Json& config,
                                    std::optional<DType> dtype) {
  std::set<const Entry*> all_scales;
  for (const Entry& entry : source.entries()) {
    const Entry* scales = scales_of(source, entry);
    if (scales == nullptr) continue;
    require_unsmoothed(source, entry);
    all_scales.insert(scales);
    for (const std::string& key : keys_of_input_scales(entry)) all_scales.insert(source.find(key));
    for (const Entry* scale : cache_scales_near(source, entry)) all_scales.insert(scale);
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
      builder.add_entry(rescale_fp8(builder, entry, *scales, config, *dtype));
    }
  }
  return std::move(builder).finish();
}

}  // namespace shardkit::models
