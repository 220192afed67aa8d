#include "lib/model/select.hpp"

#include <algorithm>

#include "lib/model/findings.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

class GlobSet {
 public:
  GlobSet(const char* flag, std::span<const std::string> globs)
      : flag_(flag), globs_(globs), used_(globs.size()) {}

  bool matches(const std::string& key) {
    bool any = false;
    for (size_t i = 0; i < globs_.size(); ++i) {
      if (glob_matches(globs_[i], key)) any = used_[i] = true;
    }
    return any;
  }

  void report_unused(Checkpoint& checkpoint) const {
    for (size_t i = 0; i < globs_.size(); ++i) {
      if (used_[i]) continue;
      checkpoint.report(
          make_finding(Code::unmatched,
                       {.message = fmt::format("{} {} matches no key", flag_, quote(globs_[i]))}));
    }
  }

 private:
  const char* flag_;
  std::span<const std::string> globs_;
  std::vector<bool> used_;
};

}  // namespace

void select_entries(Checkpoint& checkpoint, std::span<const std::string> include,
                    std::span<const std::string> exclude) {
  if (include.empty() && exclude.empty()) return;
  GlobSet included("--include", include);
  GlobSet excluded("--exclude", exclude);
  const auto dropped = [&](const std::string& key) {
    const bool wanted = include.empty() || included.matches(key);
    return excluded.matches(key) || !wanted;
  };
  std::erase_if(checkpoint.entries, [&](const Entry& entry) { return dropped(entry.key); });
  std::erase_if(checkpoint.findings, [&](const IndexFinding& found) {
    return !found.keys.empty() && std::all_of(found.keys.begin(), found.keys.end(), dropped);
  });
  included.report_unused(checkpoint);
  excluded.report_unused(checkpoint);
}

}  // namespace shardkit
