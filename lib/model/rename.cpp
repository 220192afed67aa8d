#include "lib/model/rename.hpp"

#include <regex>

#include "lib/model/findings.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

namespace shardkit {
namespace {

class Renamer {
 public:
  explicit Renamer(const std::string& rule) {
    const size_t equals = rule.rfind('=');
    if (equals == std::string::npos || equals == 0) {
      throw_cannot_run("--rename {} is not REGEX=TEXT", quote(rule));
    }
    try {
      pattern_.assign(rule.substr(0, equals));
    } catch (const std::regex_error& error) {
      throw_cannot_run("--rename {} has a bad regular expression: {}", quote(rule), error.what());
    }
    // People write groups as Python and sed do, too.
    replacement_ = std::regex_replace(rule.substr(equals + 1), std::regex(R"(\\(\d))"), "$$0$1");
  }

  std::string operator()(const std::string& name) const {
    return std::regex_replace(name, pattern_, replacement_);
  }

 private:
  std::regex pattern_;
  std::string replacement_;
};

/// A path that joins to `key` and keeps as many of the old steps as it can.
NestingPath fit_path(const NestingPath& old_path, const std::string& key, const Renamer& rename) {
  NestingPath stepwise = old_path;
  for (PathStep& step : stepwise) {
    if (auto* name = std::get_if<std::string>(&step)) *name = rename(*name);
  }
  if (join_path(stepwise) == key) return stepwise;

  NestingPath front;
  NestingPath back;
  std::string middle = "." + key + ".";
  const auto dotted = [](const PathStep& step) { return "." + join_path({step}) + "."; };
  auto first = old_path.begin();
  auto last = old_path.end();
  for (; first != last && middle.starts_with(dotted(*first)); ++first) {
    middle.erase(0, dotted(*first).size() - 1);
    front.push_back(*first);
  }
  for (; first != last && middle.ends_with(dotted(last[-1])); --last) {
    middle.resize(middle.size() - dotted(last[-1]).size() + 1);
    back.push_back(last[-1]);
  }
  if (middle.size() > 1) front.emplace_back(middle.substr(1, middle.size() - 2));
  front.insert(front.end(), back.rbegin(), back.rend());
  // The top level is always a dict.
  front[0] = join_path({front[0]});
  return front;
}

}  // namespace

void rename_entries(Checkpoint& checkpoint, std::span<const std::string> rules) {
  if (rules.empty()) return;
  for (const std::string& rule : rules) {
    const Renamer rename(rule);
    bool used = false;
    for (Entry& entry : checkpoint.entries) {
      std::string key = rename(entry.key);
      if (key == entry.key) continue;
      require_key_length(key.size());
      used = true;
      if (!entry.path.empty()) entry.path = fit_path(entry.path, key, rename);
      entry.key = std::move(key);
    }
    if (!used) {
      checkpoint.report(make_finding(
          Code::unmatched, {.message = fmt::format("--rename {} changes no key", quote(rule))}));
    }
  }
  const EntriesByKey first_with_key = entries_by_key(checkpoint.entries);
  for (const Entry& entry : checkpoint.entries) {
    if (const Entry* first = first_with_key.at(entry.key); first != &entry) {
      throw_cannot_run("--rename gives both {} and {} the name {}", quote(first->stored_key),
                       quote(entry.stored_key), quote(entry.key));
    }
  }
}

}  // namespace shardkit
