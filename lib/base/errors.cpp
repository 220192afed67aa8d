#include "lib/base/errors.hpp"

#include <cerrno>
#include <system_error>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

std::string describe_first_error(const std::vector<Finding>& findings) {
  for (const Finding& finding : findings) {
    if (finding.severity == Severity::error) return to_string(finding);
  }
  return "the checkpoint is damaged";
}

}  // namespace

DamagedError::DamagedError(std::vector<Finding> findings)
    : Error(describe_first_error(findings)), findings_(std::move(findings)) {}

void throw_errno(std::string_view action, std::string_view path) {
  const int cause = errno;
  throw_cannot_run("cannot {} {}: {}", action, printable(path),
                   std::generic_category().message(cause));
}

}  // namespace shardkit
