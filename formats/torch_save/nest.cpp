#include "formats/torch_save/nest.hpp"

#include "formats/pickle/decode.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

Kind kind_entered_by(const PathStep& step) { return step.enters_list() ? Kind::list : Kind::dict; }

[[noreturn]] void throw_nesting_clash(const Entry& entry) {
  throw_cannot_run("the nesting of {} clashes with another key's; leave one out or rename it",
                   quote(entry.key));
}

}  // namespace

Value dict_key(pickle::Document& document, const PathStep& step) {
  if (step.kind() == PathStep::Kind::other_key) {
    return pickle::decode(document.keep(step.encoded_key()), document).root;
  }
  // Integer keys must stay integers. An optimizer silently ignores state under "0" in place of 0.
  return step.kind() == PathStep::Kind::integer_key ? pickle::integer(step.number())
                                                    : document.text(step.text());
}

void Nest::put(const Entry& entry, Value value) {
  const NestingPath path = path_or_key(entry);
  Value parent = root_;
  for (size_t depth = 0; depth < path.size(); ++depth) {
    if (!takes(parent, path[depth])) throw_nesting_clash(entry);
    const bool is_last = depth + 1 == path.size();
    const auto [place, is_new] = places_.try_emplace({&parent.node(), path[depth]});
    if (is_new) {
      place->second = make_room(parent, path[depth]);
      parent.items()[place->second] = is_last ? value : container(kind_entered_by(path[depth + 1]));
    } else if (is_last) {
      throw_nesting_clash(entry);
    }
    parent = parent.items()[place->second];
  }
}

void Nest::put(const EmptyContainer& empty) {
  Value parent = root_;
  for (const PathStep& step : std::span(empty.path).first(empty.path.size() - 1)) {
    if (!takes(parent, step)) return;
    const auto place = places_.find({&parent.node(), step});
    if (place == places_.end()) return;
    parent = parent.items()[place->second];
  }
  if (!takes(parent, empty.path.back())) return;
  const auto [place, is_new] = places_.try_emplace({&parent.node(), empty.path.back()});
  if (!is_new) return;
  place->second = make_room(parent, empty.path.back());
  parent.items()[place->second] = container(empty.is_list ? Kind::list : Kind::dict);
}

Value Nest::container(Kind kind) {
  const Value value = document_.make(kind);
  containers_.insert(&value.node());
  return value;
}

bool Nest::takes(Value parent, const PathStep& step) const {
  return parent.is(kind_entered_by(step)) && containers_.contains(&parent.node());
}

size_t Nest::make_room(Value parent, const PathStep& step) {
  std::vector<Value>& items = parent.items();
  if (!step.enters_list()) {
    items.insert(items.end(), {dict_key(document_, step), Value()});
    return items.size() - 1;
  }
  const auto position = static_cast<size_t>(step.number());
  if (position >= items.size()) {
    budget_.spend(position - items.size());
    items.resize(position + 1);
  }
  return position;
}

}  // namespace shardkit::torch_save
