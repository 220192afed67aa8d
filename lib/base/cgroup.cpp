#include "lib/base/cgroup.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit {
namespace {

/// Nothing for a missing file, and for "max" and -1, which say that there is no limit.
std::optional<int64_t> limit_in(const std::filesystem::path& file, int position = 0) {
  std::ifstream words(file);
  std::string word;
  for (int i = 0; i <= position; ++i) words >> word;
  const std::optional<int64_t> number = parse_integer(word);
  return number > 0 ? number : std::nullopt;
}

void tighten(CgroupLimits& limits, const std::filesystem::path& group) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    const std::optional<int64_t> bytes = limit_in(group / name);
    if (bytes) limits.memory_bytes = std::min(*bytes, limits.memory_bytes.value_or(*bytes));
  }
  const auto add_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    constexpr int64_t kMostCores = 1 << 20;
    if (!quota || !period) return;
    const auto cores = static_cast<int>(std::min(ceil_div(*quota, *period), kMostCores));
    limits.cores = std::min(cores, limits.cores.value_or(cores));
  };
  add_quota(limit_in(group / "cpu.max"), limit_in(group / "cpu.max", 1));
  add_quota(limit_in(group / "cpu.cfs_quota_us"), limit_in(group / "cpu.cfs_period_us"));
}

}  // namespace

CgroupLimits read_cgroup_limits(const std::string& root) {
  CgroupLimits limits;
  std::ifstream memberships(root + "/proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH, with no controllers under version 2.
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = split(fields[1], ',');
    const auto has = [&](const char* name) { return std::ranges::count(controllers, name) > 0; };
    if (!fields[1].empty() && !has("cpu") && !has("memory")) continue;
    // A container may see its own group at the top, whatever path the line gives.
    std::filesystem::path group = root + "/sys/fs/cgroup/" + fields[1];
    tighten(limits, group);
    for (const std::string& step : split(line.substr(line.find('/') + 1), '/')) {
      if (step == "..") break;
      group /= step;
      tighten(limits, group);
    }
  }
  return limits;
}

const CgroupLimits& cgroup_limits() {
  static const CgroupLimits limits = read_cgroup_limits("");
  return limits;
}

}  // namespace shardkit
