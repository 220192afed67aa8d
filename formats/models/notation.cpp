#include "formats/models/notation.hpp"

#include <algorithm>
#include <set>

#include "formats/models/expression.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

Factor parse_factor(Scanner& scanner) {
  Factor terms{scanner.word("an axis")};
  while (scanner.take("+")) terms.push_back(scanner.word("an axis"));
  return terms;
}

Dim parse_dim(Scanner& scanner) {
  Dim dim;
  if (scanner.take("(")) {
    do {
      dim.factors.push_back(parse_factor(scanner));
    } while (!scanner.take(")"));
    return dim;
  }
  Factor factor = parse_factor(scanner);
  dim.is_padded = factor.size() > 1 && factor.back() == kPadding;
  if (dim.is_padded) factor.pop_back();
  dim.factors.push_back(std::move(factor));
  return dim;
}

void require_distinct_axes(const TensorPattern& tensor) {
  constexpr size_t kMostAxes = 16;
  std::set<std::string> seen;
  for (const std::string& axis : tensor.axes()) {
    if (axis == kPadding) throw_damage("padding can only end a dim, as in vocab+_");
    if (!seen.insert(axis).second) throw_damage("the axis {} stands twice", quote(axis));
  }
  if (seen.size() > kMostAxes) throw_damage("it has more than {} axes", kMostAxes);
  int sums = 0;
  for (const Dim& dim : tensor.dims) {
    for (const Factor& factor : dim.factors) sums += factor.size() > 1 ? 1 : 0;
  }
  if (sums > 1) throw_damage("it has more than one sum");
}

}  // namespace

std::string_view KeyPattern::axis_of(std::string_view step) {
  return step.starts_with('{') ? step.substr(1, step.size() - 2) : "";
}

std::vector<std::string> KeyPattern::axes() const {
  std::vector<std::string> found;
  for (const std::string& step : steps) {
    if (!axis_of(step).empty()) found.emplace_back(axis_of(step));
  }
  return found;
}

std::vector<std::string> TensorPattern::axes() const {
  std::vector<std::string> found = key.axes();
  for (const Dim& dim : dims) {
    for (const Factor& factor : dim.factors) {
      found.insert(found.end(), factor.begin(), factor.end());
    }
  }
  return found;
}

Factor TensorPattern::sum() const {
  for (const Dim& dim : dims) {
    for (const Factor& factor : dim.factors) {
      if (factor.size() > 1) return factor;
    }
  }
  return {};
}

KeyPattern parse_key(std::string_view text) {
  require_key_length(text.size());
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  text = text.substr(0, text.find_last_not_of(' ') + 1);
  if (text.empty()) throw_damage("a key is empty");
  KeyPattern key{split(text, '.')};
  for (const std::string& step : key.steps) {
    const bool is_axis = step.size() > 2 && step.starts_with('{') && step.ends_with('}');
    const std::string_view inner = is_axis ? KeyPattern::axis_of(step) : step;
    if (inner.find_first_of("{}") != std::string_view::npos) {
      throw_damage("in {}, an axis in braces must be all that stands between two dots",
                   quote(text));
    }
  }
  return key;
}

TensorPattern parse_tensor(std::string_view text) {
  try {
    const size_t bracket = text.find('[');
    if (bracket == std::string_view::npos) throw_damage("the dims in [ ] are missing");
    TensorPattern tensor{.key = parse_key(text.substr(0, bracket))};
    Scanner scanner(text.substr(bracket + 1));
    while (!scanner.take("]")) {
      tensor.dims.push_back(parse_dim(scanner));
      scanner.take(",");
    }
    scanner.require_end();
    require_distinct_axes(tensor);
    return tensor;
  } catch (const Fault& fault) {
    throw_damage("in {}, {}", quote(text), fault.what());
  }
}

void require_partition(const TensorPattern& whole, std::span<const TensorPattern> slices) {
  const Factor sum = whole.sum();
  std::vector<std::string> common = whole.axes();
  std::erase_if(common, [&](const std::string& axis) { return std::ranges::count(sum, axis) > 0; });
  if (slices.size() != std::max<size_t>(sum.size(), 1)) {
    throw_damage("one side has {}, so the other needs a sum of as many terms, and it has {}",
                 count_of(std::ssize(slices), "tensor"), sum.size());
  }
  for (size_t i = 0; i < slices.size(); ++i) {
    const std::string name = quote(join(slices[i].key.steps, "."));
    if (!slices[i].sum().empty()) throw_damage("{} has a sum, and so has the other side", name);
    std::set<std::string> wanted(common.begin(), common.end());
    if (!sum.empty()) wanted.insert(sum[i]);
    for (const std::string& axis : slices[i].axes()) {
      if (wanted.erase(axis) == 0) {
        throw_damage("{} has the axis {}, which the other side does not give it", name,
                     quote(axis));
      }
    }
    if (!wanted.empty()) throw_damage("{} lacks the axis {}", name, quote(*wanted.begin()));
  }
}

}  // namespace shardkit::models
