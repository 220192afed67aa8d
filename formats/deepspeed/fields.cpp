#include "formats/deepspeed/fields.hpp"

namespace shardkit::deepspeed {

using pickle::Kind;
using pickle::Value;

Value item_or_none(Value mapping, std::string_view key) {
  const Value* found = pickle::find_item(mapping, key);
  return found != nullptr ? *found : Value();
}

bool is_falsy(Value value) {
  if (value.is(Kind::boolean) || value.is(Kind::integer)) return value.integer() == 0;
  if (value.is(Kind::real)) return value.real() == 0;
  if (value.is(Kind::text)) return value.text().empty();
  if (value.is_sequence() || value.is(Kind::dict)) return value.items().empty();
  return value.is(Kind::none);
}

torch_save::PlainTensor require_tensor(Value value) {
  std::optional<torch_save::PlainTensor> tensor = torch_save::as_plain_tensor(value);
  if (!tensor || tensor->quantization) {
    throw_damage("it has {} where a tensor belongs", pickle::describe_kind(value));
  }
  return std::move(*tensor);
}

std::vector<Value> states_by_group(Value inner, size_t group_count) {
  std::vector<Value> states(group_count);
  const auto set = [&](int64_t group, Value state) {
    if (group < 0 || group >= std::ssize(states)) {
      throw_cannot_run("its optimizer has state number {} and only {} flat groups", group,
                       group_count);
    }
    states[group] = state;
  };
  // An elastic checkpoint has a list of the groups' states in place of a state dict.
  if (inner.is_sequence()) {
    for (int64_t group = 0; group < std::ssize(inner.items()); ++group) {
      set(group, inner.items()[group]);
    }
  }
  for_each_item(item_or_none(inner, "state"),
                [&](Value group, Value state) { set(group.integer(), state); });
  return states;
}

void replace_item(Value mapping, std::string_view key, Value value) {
  if (Value* found = pickle::find_item(mapping, key)) *found = value;
}

Value ordered_dict(pickle::Document& document, std::vector<Value> items) {
  const Value type =
      document.make(Kind::global, {document.text("collections"), document.text("OrderedDict")});
  const Value made = document.make(Kind::call, {type, document.make(Kind::tuple)});
  made.set_part(pickle::ObjectPart::dict_items, document.make(Kind::dict, std::move(items)));
  return made;
}

}  // namespace shardkit::deepspeed
