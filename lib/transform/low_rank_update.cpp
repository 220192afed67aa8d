#include "lib/transform/low_rank_update.hpp"

#include <algorithm>
#include <cmath>
#include <list>
#include <mutex>
#include <tuple>

#include "lib/base/bytes.hpp"
#include "lib/numeric/float_formats.hpp"
#include "lib/numeric/low_rank.hpp"
#include "lib/transform/computed.hpp"

namespace shardkit {

/// What the latest tensors have prepared for their tiles. Any number of threads may use it at once.
class FactorCache {
 public:
  template <class Number>
  struct Numbers {
    std::vector<Number> right;    ///< The whole right factor, if there is room for it.
    std::vector<Number> factors;  ///< What gives each output its length, if it is to have one.
  };
  using Owner = std::pair<const Computation*, int64_t>;  ///< A tensor, and a matrix in it.
  struct Slot {
    Owner owner;
    int64_t granted_bytes = 0;  ///< For the right factor: all that was asked for, or 0.
    std::mutex mutex;           ///< Held while the numbers are made.
    bool is_ready = false;
    std::tuple<Numbers<float>, Numbers<double>> numbers;
  };

  // The bytes are less than the share that computed records have for their scratch, of which these
  // use little. A thread may go back and forth between tensors that a mapping interleaves.
  explicit FactorCache(const Runtime& runtime)
      : free_bytes_(runtime.memory_bytes / 8), most_slots_(4 * size_t(thread_count(runtime))) {}

  [[nodiscard]] std::shared_ptr<Slot> slot_of(Owner owner, int64_t wanted_bytes) {
    const std::lock_guard lock(mutex_);
    const auto known = std::ranges::find(slots_, owner, &Slot::owner);
    if (known != slots_.end()) {
      slots_.splice(slots_.end(), slots_, known);
      return slots_.back();
    }
    for (auto slot = slots_.begin(); slot != slots_.end();) {
      const int64_t bytes = (*slot)->granted_bytes;
      const bool is_in_the_way =
          slots_.size() >= most_slots_ || (bytes > 0 && free_bytes_ < wanted_bytes);
      if (is_in_the_way && slot->use_count() == 1) {
        free_bytes_ += bytes;
        slot = slots_.erase(slot);
      } else {
        ++slot;
      }
    }
    Slot& slot = *slots_.emplace_back(std::make_shared<Slot>());
    slot.owner = owner;
    slot.granted_bytes = wanted_bytes <= free_bytes_ ? wanted_bytes : 0;
    free_bytes_ -= slot.granted_bytes;
    return slots_.back();
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<Slot>> slots_;  ///< The one that was used last comes last.
  int64_t free_bytes_;
  size_t most_slots_;
};

namespace {

/// Some rows or columns of a matrix.
struct Lines {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;

  /// At most `most` of the lines, from the nth on.
  [[nodiscard]] Lines part(int64_t nth, int64_t most) const {
    return {first + nth * step, std::min(most, count - nth), step};
  }
};

Grid grid_of_lines(Lines rows, Lines columns) {
  return {{rows.first, columns.first}, {rows.count, columns.count}, {rows.step, columns.step}};
}

/// The weights get left * right, which is B A, or else the product of their transposes.
template <class Number>
class UpdatedWeights final : public Computation {
 public:
  enum Input : std::uint8_t { kWeights, kA, kB, kLengths };

  UpdatedWeights(const ComputedRecord& record, const LowRankUpdate& update,
                 std::shared_ptr<FactorCache> cache)
      : matrices_(record.shape.size() == 3 ? record.shape[0] : 1),
        all_rows_{.count = record.shape[record.shape.size() - 2]},
        all_columns_{.count = record.shape.back()},
        rank_(record.inputs[kA].shape[0] / matrices_),
        scale_(static_cast<Number>(update.scale)),
        is_transposed_(update.is_transposed),
        cache_(std::move(cache)) {
    for (const Entry& input : record.inputs) dtypes_.push_back(input.dtype);
  }

  /// The factors pass through small buffers of their own. If they counted as scratch, a reader
  /// would cut its tiles down to single rows and gain nothing.
  void fill(const Grid& wanted, const ReadInput& read, std::span<char> /*scratch*/,
            char* out) const override {
    read(kWeights, wanted, out);
    const auto lines = [&](size_t dim) {
      return Lines{wanted.offsets[dim], wanted.sizes[dim], wanted.steps[dim]};
    };
    const Lines matrices = wanted.ndim() == 3 ? lines(0) : Lines{.count = 1};
    const Lines rows = lines(wanted.ndim() - 2);
    const Lines columns = lines(wanted.ndim() - 1);
    for (int64_t nth = 0; nth < matrices.count; ++nth) {
      const int64_t matrix = matrices.first + nth * matrices.step;
      const ReadInput read_own = reader_of_matrix(matrix, read);
      const auto slot =
          cache_->slot_of({this, matrix}, rank_ * padded(all_columns_.count) * sizeof(Number));
      const Prepared& prepared = prepare(*slot, read_own);
      if (add_product(rows, columns, read_own, prepared, dtypes_[kWeights], out)) note_overflow();
      out += rows.count * columns.count * element_bytes(dtypes_[kWeights]);
    }
  }

 private:
  using Prepared = FactorCache::Numbers<Number>;
  static constexpr int64_t kBufferNumbers = 32 * 1024 / sizeof(Number);

  /// Reads the factors as if they were those of one matrix alone.
  [[nodiscard]] ReadInput reader_of_matrix(int64_t matrix, const ReadInput& read) const {
    return [this, matrix, &read](size_t input, Grid grid, char* out) {
      if (input == kA) grid.offsets[0] += matrix * rank_;
      if (input == kB) {
        grid.offsets[1] = grid.offsets[1] * matrices_ + matrix;
        grid.steps[1] *= matrices_;
      }
      read(input, grid, out);
    };
  }

  /// The padding also keeps rows whose length is a power of two out of each other's cache sets.
  static int64_t padded(int64_t columns) { return columns + kLowRankPadding; }

  [[nodiscard]] int64_t lines_in_buffer() const {
    return std::max<int64_t>(kBufferNumbers / rank_, 1);
  }

  /// Puts the element in row i and column j of the grid at `out[i * down + j * across]`.
  void read_numbers(Input input, const Grid& grid, const ReadInput& read, Number* out, int64_t down,
                    int64_t across) const {
    const int64_t count = volume(grid.sizes);
    const int64_t length = grid.sizes.back();
    std::vector<char> stored(count * element_bytes(dtypes_[input]));
    read(input, grid, stored.data());
    with_float_format(dtypes_[input], [&](auto format) {
      using Bits = typename decltype(format)::Bits;
      const char* next = stored.data();
      for (int64_t i = 0; i < count / length; ++i) {
        for (int64_t j = 0; j < length; ++j, next += sizeof(Bits)) {
          out[i * down + j * across] = static_cast<Number>(format.value(load<Bits>(next)));
        }
      }
    });
  }

  /// Reads the numbers that some columns of A, or some rows of B, have for each step of the rank.
  void read_factor(Input input, Lines lines, const ReadInput& read, Number* out,
                   int64_t line_stride, int64_t rank_stride) const {
    const Lines ranks{.count = rank_};
    if (input == kA) {
      read_numbers(kA, grid_of_lines(ranks, lines), read, out, rank_stride, line_stride);
    } else {
      read_numbers(kB, grid_of_lines(lines, ranks), read, out, line_stride, rank_stride);
    }
  }

  [[nodiscard]] std::vector<Number> read_right(Lines columns, const ReadInput& read) const {
    std::vector<Number> right(rank_ * padded(columns.count));
    for (int64_t nth = 0; nth < columns.count; nth += lines_in_buffer()) {
      read_factor(is_transposed_ ? kB : kA, columns.part(nth, lines_in_buffer()), read,
                  right.data() + nth, 1, padded(columns.count));
    }
    return right;
  }

  const Prepared& prepare(FactorCache::Slot& slot, const ReadInput& read) const {
    const std::lock_guard lock(slot.mutex);
    auto& prepared = std::get<Prepared>(slot.numbers);
    if (slot.is_ready) return prepared;
    if (slot.granted_bytes > 0) prepared.right = read_right(all_columns_, read);
    if (dtypes_.size() > kLengths) prepared.factors = find_factors(read, prepared);
    slot.is_ready = true;
    return prepared;
  }

  /// Takes a pass over the whole sum, and adds each output's squares in the order of its inputs.
  [[nodiscard]] std::vector<Number> find_factors(const ReadInput& read,
                                                 const Prepared& prepared) const {
    constexpr DType kOwnDType = sizeof(Number) == sizeof(float) ? DType::float32 : DType::float64;
    const int64_t outputs = (is_transposed_ ? all_columns_ : all_rows_).count;
    const int64_t width = std::min(all_columns_.count, kBufferNumbers / 2);
    const int64_t height = 2 * kBufferNumbers / width;
    std::vector<double> squares(outputs);
    std::vector<Number> sums(height * width);
    for (int64_t row = 0; row < all_rows_.count; row += height) {
      for (int64_t column = 0; column < all_columns_.count; column += width) {
        const Lines rows = all_rows_.part(row, height);
        const Lines columns = all_columns_.part(column, width);
        read_numbers(kWeights, grid_of_lines(rows, columns), read, sums.data(), columns.count, 1);
        add_product(rows, columns, read, prepared, kOwnDType, reinterpret_cast<char*>(sums.data()));
        for (int64_t j = 0; j < columns.count; ++j) {
          for (int64_t i = 0; i < rows.count; ++i) {
            const double sum = sums[i * columns.count + j];
            squares[is_transposed_ ? column + j : row + i] += sum * sum;
          }
        }
      }
    }
    std::vector<Number> factors(outputs);
    read_numbers(kLengths, {{0}, {outputs}, {1}}, read, factors.data(), 0, 1);
    for (int64_t i = 0; i < outputs; ++i) {
      factors[i] = static_cast<Number>(factors[i] / std::sqrt(squares[i]));
    }
    return factors;
  }

  /// Returns whether a number has overflowed.
  bool add_product(Lines rows, Lines columns, const ReadInput& read, const Prepared& prepared,
                   DType dtype, char* weights) const {
    const bool has_right = !prepared.right.empty() && columns.step == 1;
    const int64_t width = has_right ? columns.count : lines_in_buffer();
    LowRankBlock<Number> block{
        .rank = rank_, .scale = scale_, .dtype = dtype, .stride = columns.count};
    std::vector<Number> left(std::min(rows.count, lines_in_buffer()) * rank_);
    std::vector<Number> right;
    std::vector<Number> factors;
    bool overflows = false;
    for (int64_t row = 0; row < rows.count; row += lines_in_buffer()) {
      const Lines some_rows = rows.part(row, lines_in_buffer());
      read_factor(is_transposed_ ? kA : kB, some_rows, read, left.data(), rank_, 1);
      block.rows = some_rows.count;
      block.left = left.data();
      for (int64_t column = 0; column < columns.count; column += width) {
        const Lines some_columns = columns.part(column, width);
        if (!has_right) right = read_right(some_columns, read);
        block.columns = some_columns.count;
        block.right = has_right ? prepared.right.data() + columns.first : right.data();
        block.right_stride = padded((has_right ? all_columns_ : some_columns).count);
        if (!prepared.factors.empty()) {
          const Lines outputs = is_transposed_ ? some_columns : some_rows;
          factors.resize(outputs.count);
          for (int64_t i = 0; i < outputs.count; ++i) {
            factors[i] = prepared.factors[outputs.first + i * outputs.step];
          }
          (is_transposed_ ? block.column_factors : block.row_factors) = factors.data();
        }
        block.weights = weights + (row * columns.count + column) * element_bytes(dtype);
        overflows |= add_low_rank(block);
      }
    }
    return overflows;
  }

  std::vector<DType> dtypes_;  ///< The dtype of each input.
  int64_t matrices_;
  Lines all_rows_;
  Lines all_columns_;
  int64_t rank_;
  Number scale_;
  bool is_transposed_;
  std::shared_ptr<FactorCache> cache_;
};

}  // namespace

LowRankUpdater::LowRankUpdater(StateDictBuilder& builder, const Runtime& runtime)
    : builder_(builder), cache_(std::make_shared<FactorCache>(runtime)) {}

Entry LowRankUpdater::updated(const LowRankUpdate& update) {
  ComputedRecord record{.dtype = update.weights.dtype,
                        .shape = update.weights.shape,
                        .inputs = {update.weights, update.a, update.b}};
  if (update.lengths) record.inputs.push_back(*update.lengths);
  if (record.dtype == DType::float64) {
    record.computation = std::make_shared<UpdatedWeights<double>>(record, update, cache_);
  } else {
    record.computation = std::make_shared<UpdatedWeights<float>>(record, update, cache_);
  }
  return in_place_of_first_input(builder_, std::move(record));
}

}  // namespace shardkit
