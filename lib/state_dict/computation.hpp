/// Computed records: tensors that no file holds, whose elements are made on demand from other
/// entries. Reshaping, dequantising and averaging all work so. Chunks view a computed record as
/// they view a stored one, and the pass that reads it checks the CRCs of its inputs.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lib/geometry/box.hpp"
#include "lib/state_dict/entry.hpp"

namespace shardkit {

/// Fills `out` with some elements of the input that has this position.
using ReadInput = std::function<void(size_t input, const Grid& wanted, char* out)>;

/// How the elements of a computed record follow from those of its inputs. It knows the inputs only
/// by their positions. Any number of threads may use it at once.
class Computation {
 public:
  virtual ~Computation() = default;

  /// The working memory that fill() needs. A reader asks for less at a time if that is too much.
  [[nodiscard]] virtual int64_t scratch_bytes(const Grid& /*wanted*/) const { return 0; }

  /// Makes the `wanted` elements of the record in `out`. Neither buffer is aligned.
  virtual void fill(const Grid& wanted, const ReadInput& read, std::span<char> scratch,
                    char* out) const = 0;

  /// Whether fill() has made a value infinite because the record's dtype cannot hold it.
  [[nodiscard]] bool has_overflowed() const { return has_overflowed_; }

 protected:
  void note_overflow() const { has_overflowed_ = true; }

 private:
  mutable std::atomic<bool> has_overflowed_ = false;
};

/// A row-major tensor, which chunks view as they do the data of a stored record.
struct ComputedRecord {
  DType dtype = DType::uint8;
  Shape shape;
  /// Tensors in the state dict's storage that need not be among its entries, and may be computed
  /// too. Reads follow the order in which the first is stored, if it has as many dims as `shape`,
  /// or else that of a transposed one with this very shape.
  std::vector<Entry> inputs;
  std::shared_ptr<const Computation> computation;

  // The builder sets these.
  bool inputs_can_be_read = true;
  int depth = 1;  ///< The longest chain of computed records that starts with this one.
};

}  // namespace shardkit
