#include "lib/transform/rename.hpp"

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/rename_rule.hpp"

namespace shardkit {
namespace {

/// The step that `text` makes in the place of `old`. An integer key that gets another number is
/// still an integer.
PathStep step_in_place_of(const PathStep& old, std::string text) {
  if (text == old.text()) return old;
  const std::optional<int64_t> number = parse_integer(text);
  const bool stays_integer =
      old.kind() == PathStep::Kind::integer_key && number && std::to_string(*number) == text;
  return stays_integer ? PathStep::integer_key(*number) : PathStep(std::move(text));
}

/// A path that joins to `key` and keeps as many of the old steps as it can.
NestingPath fit_path(const NestingPath& old_path, const std::string& key, RenameRule& rule) {
  if (old_path.empty()) return {};
  NestingPath stepwise;
  for (const PathStep& step : old_path) {
    stepwise.push_back(step.enters_list() ? step : step_in_place_of(step, rule.apply(step.text())));
  }
  return join_path(stepwise) == key ? stepwise : keep_ends_of_path(old_path, key);
}

/// Returns whether the rule changed any key.
bool apply_rename_rule(RenameRule& rule, std::vector<Entry>& entries) {
  bool changed = false;
  for (Entry& entry : entries) {
    const std::string key = rule.apply(entry.key);
    if (key == entry.key) continue;
    require_key_length(key.size());
    entry.rename(key, fit_path(entry.unpack_path(), key, rule));
    changed = true;
  }
  return changed;
}

/// Moves empty containers as the rule would move a key in them, and drops those whose name it
/// erases.
void rename_containers(RenameRule& rule, std::vector<EmptyContainer>& containers) {
  for (EmptyContainer& container : containers) {
    const std::string old_key = join_path(container.path);
    std::string key = rule.apply(old_key);
    if (key == old_key) {
      key = rule.apply(old_key + ".");
      if (key.ends_with('.')) key.pop_back();
    }
    if (key == old_key) continue;
    require_key_length(key.size());
    container.path = key.empty() ? NestingPath() : fit_path(container.path, key, rule);
  }
  std::erase_if(containers, [](const EmptyContainer& container) { return container.path.empty(); });
}

}  // namespace

NestingPath keep_ends_of_path(std::span<const PathStep> old_steps, const std::string& key) {
  const auto dotted = [](const PathStep& step) { return "." + step.text() + "."; };
  // With a dot at each end, every step of the key stands between two dots.
  std::string rest = "." + key + ".";
  NestingPath path;
  while (!old_steps.empty() && rest.starts_with(dotted(old_steps.front()))) {
    rest.erase(0, old_steps.front().text().size() + 1);
    path.push_back(old_steps.front());
    old_steps = old_steps.subspan(1);
  }
  NestingPath back;
  while (!old_steps.empty() && rest.ends_with(dotted(old_steps.back()))) {
    rest.resize(rest.size() - old_steps.back().text().size() - 1);
    back.push_back(old_steps.back());
    old_steps = old_steps.first(old_steps.size() - 1);
  }
  if (rest != ".") {
    std::string middle = rest.substr(1, rest.size() - 2);
    path.push_back(old_steps.size() == 1 ? step_in_place_of(old_steps[0], std::move(middle))
                                         : PathStep(std::move(middle)));
  }
  path.insert(path.end(), back.rbegin(), back.rend());
  // The top level is always a dict.
  if (path[0].enters_list()) path[0] = PathStep(path[0].text());
  return path;
}

StateDict rename_entries(const StateDict& source, std::span<const std::string> rules) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  builder.keep_findings_of(source);
  std::vector<Entry> entries(source.entries().begin(), source.entries().end());
  std::vector<EmptyContainer> containers(source.empty_containers().begin(),
                                         source.empty_containers().end());
  for (const std::string& text : rules) {
    RenameRule rule(text);
    rename_containers(rule, containers);
    const bool changed = apply_rename_rule(rule, entries);
    if (!changed) {
      builder.report(make_finding(
          Code::unmatched, {.message = fmt::format("--rename {} changes no key", quote(text))}));
    }
  }
  builder.set_empty_containers(std::move(containers));
  builder.reserve_entries(entries.size());
  for (Entry& entry : entries) {
    if (const Entry* first = builder.so_far().find(entry.key)) {
      throw_cannot_run("--rename gives both {} and {} the name {}", quote(first->stored_key()),
                       quote(entry.stored_key()), quote(entry.key));
    }
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
