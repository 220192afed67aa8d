#include "formats/models/saved_names/operations.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardkit::models::saved_names {
namespace {

using Piece = Assembly::Piece;

/// This is a hundred times what models have. A file can claim any size for a tensor of stride 0.
constexpr int64_t kMostParts = 100'000;

template <class Item>
auto iterator_at(std::vector<Item>& items, size_t position) {
  return items.begin() + static_cast<std::ptrdiff_t>(position);
}

/// Removes the axes on `dim` that have one element.
void drop_unit_axes(Piece& piece, size_t dim) {
  for (size_t axis = piece.sizes.size(); axis-- > 0;) {
    if (piece.to.steps[axis].dim != dim || piece.sizes[axis] != 1) continue;
    piece.sizes.erase(iterator_at(piece.sizes, axis));
    piece.from.steps.erase(iterator_at(piece.from.steps, axis));
    piece.to.steps.erase(iterator_at(piece.to.steps, axis));
  }
}

/// Adds to `part` what `piece` has of the rows from `begin` to `end`. Returns false if an end cuts
/// through one step of the piece's outermost axis.
bool add_clipped(Piece piece, size_t dim, int64_t begin, int64_t end, Assembly& part) {
  std::optional<size_t> outer;
  int64_t& first = piece.to.origin[dim];
  int64_t last = first;
  for (size_t axis = 0; axis < piece.sizes.size(); ++axis) {
    const AxisMap::Step& step = piece.to.steps[axis];
    if (step.dim != dim || piece.sizes[axis] == 1) continue;
    last += (piece.sizes[axis] - 1) * step.length;
    if (!outer || step.length > piece.to.steps[*outer].length) outer = axis;
  }
  if (last < begin || first >= end) return true;
  if (outer && (first < begin || last >= end)) {
    const int64_t length = piece.to.steps[*outer].length;
    const int64_t before = std::max<int64_t>(begin - first, 0);
    if (before % length != 0 || (last >= end && (end - first) % length != 0)) return false;
    if (last >= end) piece.sizes[*outer] = (end - first) / length;
    piece.sizes[*outer] -= before / length;
    const AxisMap::Step& in_source = piece.from.steps[*outer];
    piece.from.origin[in_source.dim] += before / length * in_source.length;
    first += before;
  }
  first -= begin;
  part.pieces.push_back(std::move(piece));
  return true;
}

/// Cuts `tensor` into parts of these lengths. Returns none if that cannot be done.
std::vector<Assembly> cut(const Assembly& tensor, size_t dim, const Shape& lengths) {
  std::vector<Assembly> parts;
  int64_t begin = 0;
  for (const int64_t length : lengths) {
    if (length <= 0) return {};
    Assembly& part = parts.emplace_back(Assembly{.shape = tensor.shape});
    part.shape[dim] = length;
    for (const Piece& piece : tensor.pieces) {
      if (!add_clipped(piece, dim, begin, begin + length, part)) return {};
    }
    begin += length;
  }
  return parts;
}

bool concatenate(std::vector<Assembly>& tensors, size_t dim) {
  Assembly joined{.shape = tensors[0].shape};
  joined.shape[dim] = 0;
  for (Assembly& tensor : tensors) {
    const int64_t length = std::exchange(tensor.shape[dim], joined.shape[dim]);
    if (tensor.shape != joined.shape) return false;
    for (Piece& piece : tensor.pieces) {
      piece.to.origin[dim] += joined.shape[dim];
      joined.pieces.push_back(std::move(piece));
    }
    joined.shape[dim] += length;
  }
  tensors.clear();
  tensors.push_back(std::move(joined));
  return true;
}

bool stack(std::vector<Assembly>& tensors, size_t dim) {
  for (Assembly& tensor : tensors) {
    tensor.shape.insert(iterator_at(tensor.shape, dim), 1);
    for (Piece& piece : tensor.pieces) {
      piece.to.origin.insert(iterator_at(piece.to.origin, dim), 0);
      for (AxisMap::Step& step : piece.to.steps) step.dim += step.dim >= dim ? 1 : 0;
    }
  }
  return concatenate(tensors, dim);
}

bool unstack(std::vector<Assembly>& tensors, size_t dim) {
  const int64_t count = tensors[0].shape[dim];
  if (tensors.size() != 1 || count > kMostParts) return false;
  tensors = cut(tensors[0], dim, Shape(count, 1));
  for (Assembly& tensor : tensors) {
    tensor.shape.erase(iterator_at(tensor.shape, dim));
    for (Piece& piece : tensor.pieces) {
      drop_unit_axes(piece, dim);
      piece.to.origin.erase(iterator_at(piece.to.origin, dim));
      for (AxisMap::Step& step : piece.to.steps) step.dim -= step.dim > dim ? 1 : 0;
    }
  }
  return !tensors.empty();
}

/// The lengths of the parts of a split, or none if `length` cannot be shared out.
Shape lengths_of_parts(int64_t length, int64_t count, Shape shares) {
  if (count <= 0 || count > kMostParts) return {};
  if (shares.empty()) {
    Shape lengths(count, (length + count - 1) / count);
    lengths.back() = length - (count - 1) * lengths[0];
    return lengths;
  }
  if (std::ranges::min(shares) <= 0) return {};
  const int64_t total = std::reduce(shares.begin(), shares.end());
  if (length % total != 0) return {};
  for (int64_t& share : shares) share *= length / total;
  return shares;
}

bool split_one(const Operation& operation, size_t target_count, Operands& operands) {
  if (operands.size() != 1 || operands[0].size() != 1) return false;
  const Assembly& tensor = operands[0][0];
  const int64_t count = operation.count.value_or(static_cast<int64_t>(target_count));
  std::vector<Assembly> parts = cut(
      tensor, operation.dim, lengths_of_parts(tensor.shape[operation.dim], count, operation.sizes));
  if (parts.empty()) return false;
  operands.assign(target_count, {});
  for (size_t i = 0; i < parts.size(); ++i) {
    operands[operation.count ? 0 : i].push_back(std::move(parts[i]));
  }
  return true;
}

void transpose(Assembly& tensor, const Operation& operation) {
  const size_t dim = operation.dim;
  const size_t other = operation.other_dim;
  if (!operation.sizes.empty() &&
      (operation.sizes[0] == operation.sizes[1] ||
       operation.sizes != Shape{tensor.shape[other], tensor.shape[dim]})) {
    return;
  }
  std::swap(tensor.shape[dim], tensor.shape[other]);
  for (Piece& piece : tensor.pieces) {
    std::swap(piece.to.origin[dim], piece.to.origin[other]);
    for (AxisMap::Step& step : piece.to.steps) {
      if (step.dim == dim || step.dim == other) step.dim = dim + other - step.dim;
    }
  }
}

/// Makes two axes of the one on `dim` that runs across multiples of `period`, if there is one.
/// Returns false if it does not cover whole periods.
bool break_axis(Piece& piece, size_t dim, int64_t period) {
  for (size_t axis = 0; axis < piece.sizes.size(); ++axis) {
    const AxisMap::Step step = piece.to.steps[axis];
    const int64_t start = piece.to.origin[dim] % period;
    if (step.dim != dim || step.length % period == 0) continue;
    if (start + (piece.sizes[axis] - 1) * step.length < period) continue;
    const int64_t inner = period / step.length;
    if (period % step.length != 0 || start >= step.length || piece.sizes[axis] % inner != 0) {
      return false;
    }
    const AxisMap::Step in_source = piece.from.steps[axis];
    piece.sizes.insert(iterator_at(piece.sizes, axis), piece.sizes[axis] / inner);
    piece.sizes[axis + 1] = inner;
    piece.to.steps.insert(iterator_at(piece.to.steps, axis), {dim, period});
    piece.from.steps.insert(iterator_at(piece.from.steps, axis),
                            {in_source.dim, in_source.length * inner});
    break;
  }
  return true;
}

/// Sees each block as a matrix with two columns, or two rows for the inverse, and transposes it.
bool unzip(Assembly& tensor, const Operation& operation) {
  const size_t dim = operation.dim;
  const int64_t blocks = operation.count.value_or(1);
  if (blocks <= 0 || tensor.shape[dim] % (2 * blocks) != 0) return false;
  const int64_t block = tensor.shape[dim] / blocks;
  const int64_t columns = operation.is_inverse ? block / 2 : 2;
  const auto moved = [&](int64_t at) {
    return at / block * block + at % columns * (block / columns) + at % block / columns;
  };
  for (Piece& piece : tensor.pieces) {
    if (!break_axis(piece, dim, block) || !break_axis(piece, dim, columns)) return false;
    drop_unit_axes(piece, dim);
    piece.to.origin[dim] = moved(piece.to.origin[dim]);
    for (AxisMap::Step& step : piece.to.steps) {
      if (step.dim == dim) step.length = moved(step.length);
    }
  }
  return true;
}

}  // namespace

Assembly Assembly::whole(size_t source, const Shape& shape) {
  AxisMap same{.origin = Shape(shape.size())};
  for (size_t dim = 0; dim < shape.size(); ++dim) same.steps.push_back({.dim = dim});
  return {shape, {{source, shape, same, same}}};
}

bool apply_operation(const Operation& operation, size_t target_count, Operands& operands) {
  using Kind = Operation::Kind;
  const size_t least_ndim =
      std::max(operation.dim, operation.other_dim) + (operation.kind == Kind::stack ? 0 : 1);
  for (const std::vector<Assembly>& tensors : operands) {
    for (const Assembly& tensor : tensors) {
      if (tensor.shape.size() < least_ndim) return false;
    }
  }
  if (operation.kind == Kind::split) return split_one(operation, target_count, operands);
  if (operation.kind == Kind::concatenate) {
    for (size_t i = 1; i < operands.size(); ++i) {
      std::ranges::move(operands[i], std::back_inserter(operands[0]));
    }
    operands.resize(1);
    return concatenate(operands[0], operation.dim);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operation.only.empty() && std::ranges::count(operation.only, i) == 0) continue;
    if (operation.kind == Kind::stack && !stack(operands[i], operation.dim)) return false;
    if (operation.kind == Kind::unstack && !unstack(operands[i], operation.dim)) return false;
    for (Assembly& tensor : operands[i]) {
      if (operation.kind == Kind::transpose) transpose(tensor, operation);
      if (operation.kind == Kind::unzip && !unzip(tensor, operation)) return false;
    }
  }
  return true;
}

}  // namespace shardkit::models::saved_names
