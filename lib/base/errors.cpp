#include "lib/base/errors.hpp"

#include <algorithm>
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

std::string describe_losses(const std::vector<Finding>& losses) {
  std::vector<std::string> flags;
  for (const Finding& loss : losses) {
    std::string flag = "--allow " + loss.code;
    if (std::ranges::count(flags, flag) == 0) flags.push_back(std::move(flag));
  }
  return fmt::format("nothing is written; to accept {}, add {}",
                     losses.size() == 1 ? "this loss" : "these losses", join(flags, " "));
}

}  // namespace

LossError::LossError(std::vector<Finding> losses)
    : Error(describe_losses(losses)), losses_(std::move(losses)) {}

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
