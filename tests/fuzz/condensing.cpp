#include "tests/fuzz/condensing.hpp"

#include <unordered_set>

#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"

namespace shardkit::fuzz {
namespace {

using pickle::Kind;
using pickle::Value;

/// Takes each object as a copy, which it can put back in the token's place.
class CopyingCondenser final : public pickle::Condenser {
 public:
  int64_t condense(Value object) override {
    taken_.push_back(copy_unshared(object, 0));
    return std::ssize(taken_) - 1;
  }

  void put_back(Value& root) const {
    std::unordered_set<const pickle::Node*> seen;
    for (std::vector<Value*> pending{&root}; !pending.empty();) {
      Value& value = *pending.back();
      pending.pop_back();
      if (value.is(Kind::token)) value = taken_[value.integer()];
      if (!value.has_node() || !seen.insert(&value.node()).second) continue;
      for (Value& item : value.items()) pending.push_back(&item);
    }
  }

 private:
  Value copy_unshared(Value value, int depth) {
    require_nesting(depth);
    if (!value.has_node() || value.node().shared) return value;
    const Value copy = copies_.copy(value);
    for (Value& item : copy.items()) item = copy_unshared(item, depth + 1);
    return copy;
  }

  pickle::Document copies_;
  std::vector<Value> taken_;
};

}  // namespace

std::optional<bool> condensing_changes_nothing(std::string_view pickled) {
  const std::string padded = std::string(pickled) + std::string(kSkimmerPadding, '\0');
  const auto rewritten = [&](CopyingCondenser* condenser) -> std::optional<std::string> {
    try {
      pickle::Document document;
      Value root = pickle::decode(padded, document, condenser).root;
      if (condenser != nullptr) condenser->put_back(root);
      WorkBudget budget(std::ssize(padded), "the pickle");
      return pickle::encode(root, budget);
    } catch (const Fault&) {
      return std::nullopt;
    }
  };
  CopyingCondenser condenser;
  const std::optional<std::string> condensed = rewritten(&condenser);
  return condensed ? std::optional(condensed == rewritten(nullptr)) : std::nullopt;
}

}  // namespace shardkit::fuzz
