#include "formats/torch_save/nest.hpp"

#include <algorithm>

#include "lib/text/format.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

Kind kind_entered_by(const PathStep& step) {
  return std::holds_alternative<std::string>(step) ? Kind::dict : Kind::list;
}

[[noreturn]] void clash(const Entry& entry) {
  throw_cannot_run("the nesting of {} clashes with another key's; leave one out or rename it",
                   quote(entry.key));
}

}  // namespace

void Nest::put(const Entry& entry, Value value) {
  const NestingPath path = path_or_key(entry);
  Value parent = root_;
  for (size_t depth = 0; depth < path.size(); ++depth) {
    if (!takes(parent, path[depth])) clash(entry);
    const bool is_last = depth + 1 == path.size();
    const auto [place, is_new] = places_.try_emplace({&parent.node(), path[depth]});
    if (is_new) {
      const bool was_integer =
          std::count(entry.integer_steps.begin(), entry.integer_steps.end(), depth) > 0;
      place->second = make_room(parent, path[depth], was_integer);
      parent.items()[place->second] = is_last ? value : container(kind_entered_by(path[depth + 1]));
    } else if (is_last) {
      clash(entry);
    }
    parent = parent.items()[place->second];
  }
}

void Nest::put(const EmptyContainer& empty) {
  Value parent = root_;
  for (const PathStep& step : std::span(empty.path).first(empty.path.size() - 1)) {
    const auto place = takes(parent, step) ? places_.find({&parent.node(), step}) : places_.end();
    if (place == places_.end()) return;
    parent = parent.items()[place->second];
  }
  if (!takes(parent, empty.path.back())) return;
  const auto [place, is_new] = places_.try_emplace({&parent.node(), empty.path.back()});
  if (!is_new) return;
  place->second = make_room(parent, empty.path.back(), empty.has_integer_key);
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

size_t Nest::make_room(Value parent, const PathStep& step, bool was_integer) {
  std::vector<Value>& items = parent.items();
  if (const auto* name = std::get_if<std::string>(&step)) {
    // An optimizer would load state under "0" without a word, and never use it.
    const std::optional<int64_t> number = was_integer ? parse_integer(*name) : std::nullopt;
    items.insert(items.end(), {number ? pickle::integer(*number) : document_.text(*name), Value()});
    return items.size() - 1;
  }
  const auto position = static_cast<size_t>(std::get<int64_t>(step));
  if (position >= items.size()) {
    budget_.spend(position - items.size());
    items.resize(position + 1);
  }
  return position;
}

}  // namespace shardkit::torch_save
