#include "lib/io/inputs.hpp"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>

namespace shardkit {
namespace {

namespace fs = std::filesystem;

std::mutex hidden_inputs_mutex;
std::set<std::string> hidden_inputs;

/// Whether any folder on the way to `path`, or `path` itself, is `hidden`.
bool leads_through(fs::path path, const std::string& hidden) {
  std::error_code error;
  for (; path != path.parent_path(); path = path.parent_path()) {
    if (fs::equivalent(path, hidden, error)) return true;
  }
  return false;
}

}  // namespace

void note_input(const std::string& path) {
  std::error_code error;
  // Both count: the file itself, and the name by which it is reached, which may be a link.
  const fs::path named = fs::absolute(path, error);
  const fs::path real = fs::canonical(path, error);
  for (const fs::path& spelling : {named, real}) {
    if (spelling.native().find(kHiddenMark) == std::string::npos) continue;
    const std::lock_guard lock(hidden_inputs_mutex);
    hidden_inputs.insert(spelling);
  }
}

bool holds_input(const std::string& hidden) {
  const std::lock_guard lock(hidden_inputs_mutex);
  return std::any_of(hidden_inputs.begin(), hidden_inputs.end(),
                     [&](const std::string& input) { return leads_through(input, hidden); });
}

}  // namespace shardkit
