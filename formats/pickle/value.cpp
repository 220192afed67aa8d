#include "formats/pickle/value.hpp"

#include "formats/pickle/access.hpp"

namespace shardkit::pickle {

void Value::throw_wrong_kind(const char* wanted) const {
  throw_damage("its pickle has {} where {} belongs", describe_kind(*this), wanted);
}

Value Document::make(Kind kind, std::vector<Value> items) {
  const Value value = make(kind);
  value.items() = std::move(items);
  return value;
}

Value Document::integers(Kind kind, std::span<const int64_t> numbers) {
  const Value value = make(kind);
  for (const int64_t number : numbers) value.items().push_back(integer(number));
  return value;
}

Value Document::copy(Value value) {
  return value.has_node() ? make(value.kind(), value.items()) : value;
}

}  // namespace shardkit::pickle
