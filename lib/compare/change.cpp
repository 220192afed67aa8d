#include <algorithm>
#include <cmath>
#include <limits>

#include "shardkit/diff.hpp"

namespace shardkit {

Change& Change::operator+=(const Change& other) {
  a_squares += other.a_squares;
  b_squares += other.b_squares;
  difference_squares += other.difference_squares;
  products += other.products;
  non_finite += other.non_finite;
  return *this;
}

double Change::relative_l2() const {
  if (non_finite > 0 || std::isinf(difference_squares)) {
    return std::numeric_limits<double>::infinity();
  }
  return difference_squares == 0 ? 0 : std::sqrt(difference_squares) / std::sqrt(a_squares);
}

std::optional<double> Change::cosine() const {
  const double ratio = products / std::sqrt(a_squares) / std::sqrt(b_squares);
  return std::isfinite(ratio) ? std::optional(std::clamp(ratio, -1.0, 1.0)) : std::nullopt;
}

void rank_by_change(std::vector<DetailedDifference>& differences) {
  const auto size_of = [](const DetailedDifference& difference) {
    if (!difference.numbers) return std::pair(false, -1.0);
    const Change& change = difference.numbers->change;
    return std::pair(change.non_finite > 0, change.relative_l2());
  };
  std::ranges::stable_sort(differences, std::greater(), size_of);
}

}  // namespace shardkit
