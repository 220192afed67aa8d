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
  const std::string message = fmt::format("cannot {} {}: {}", action, printable(path),
                                          std::generic_category().message(cause));
  if (cause == ENOENT) throw ChangedError(message);
  throw IoError(message);
}

std::optional<std::string> refusal_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const IoError&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace shardkit
