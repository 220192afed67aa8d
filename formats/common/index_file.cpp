#include "formats/common/index_file.hpp"

#include <algorithm>

#include "formats/pickle/globals.hpp"
#include "lib/base/text.hpp"
#include "lib/format/format.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {
namespace {

/// Returns why the file could not be read, or nothing if `read` succeeded.
std::optional<Finding> try_to_read(
    const Folder& folder, const IndexFile& file,
    const std::function<void(const std::shared_ptr<const Readable>&)>& read) {
  const auto finding = [&](Code code, std::string message) {
    return make_finding(code, {.file = file.name, .message = std::move(message)});
  };
  if (!is_safe_path(file.name)) {
    return finding(Code::unsafe_path, "the path leads outside the checkpoint");
  }
  const std::shared_ptr<const Readable> content = folder.open(file.name);
  if (!content) return finding(file.missing_code, "the file is missing");
  try {
    read(content);
    return std::nullopt;
  } catch (const Fault& fault) {
    const std::string impostor = describe_impostor(read_head(*content, Format::kHeadSize));
    if (!impostor.empty()) return finding(Code::bad_metadata, impostor);
    return finding(fault.code_or(Code::bad_metadata), fault.what());
  } catch (const IoError&) {
    throw;
  } catch (const Error& error) {
    // A parser's refusal mostly does not know the file.
    const std::string path = printable(folder.path_of(file.name));
    const bool names_file = std::string_view(error.what()).find(path) != std::string_view::npos;
    if (names_file) throw;
    throw_cannot_run("{}: {}", path, error.what());
  }
}

}  // namespace

bool is_lfs_pointer(std::string_view head) { return head.starts_with("version https://git-lfs"); }

std::string describe_impostor(std::string_view raw_head) {
  const std::string head = lower_case(raw_head);
  if (head.empty()) return "it is empty";
  if (is_lfs_pointer(head)) {
    return "it is a Git LFS pointer, not the file itself; run `git lfs pull`";
  }
  if (head.find_first_not_of('\0') == std::string::npos) return "it starts with nothing but zeros";
  const std::string text = head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
  if (text.starts_with("<!doctype") || text.starts_with("<html")) {
    return "it is an HTML page, probably the error page of a failed download";
  }
  if (text.starts_with("<?xml")) {
    return "it is an XML document, probably the error of a failed download";
  }
  return "";
}

bool read_index_file(StateDictBuilder& builder, const IndexFile& file,
                     const std::function<void(const std::shared_ptr<const Readable>&)>& read) {
  if (is_safe_path(file.name)) builder.origin().index_files.push_back(file.name);
  std::optional<Finding> trouble = try_to_read(builder.origin().folder, file, read);
  if (!trouble) return true;
  if (!file.listed_keys.empty()) {
    trouble->message +=
        fmt::format(" (it holds {})", count_of(std::ssize(file.listed_keys), "key"));
  }
  builder.report(std::move(*trouble),
                 {.keys = file.listed_keys.strings(), .prefix = file.key_prefix});
  builder.mark_incomplete();
  return false;
}

void warn_of_suspects(StateDictBuilder& builder, const IndexFile& file,
                      std::span<const pickle::Value> globals) {
  const std::vector<std::string> names = pickle::suspect_callables(globals);
  if (!names.empty()) {
    builder.report(suspect_callable_warning(file.name, names), {.prefix = file.key_prefix});
  }
}

void warn_of_suspects_and_requirements(StateDictBuilder& builder, const IndexFile& file,
                                       std::span<const pickle::Value> globals) {
  warn_of_suspects(builder, file, globals);
  const std::vector<std::string> needs = pickle::requirements_of(globals);
  if (needs.empty()) return;
  const std::string message = "its values load only with " + join(needs, " and ");
  // The files of all ranks have the same requirements, so only the first file is reported.
  for (const IndexFinding& earlier : builder.so_far().findings()) {
    if (earlier.finding.message == message && earlier.scope.prefix == file.key_prefix) return;
  }
  builder.report(make_finding(Code::not_portable, {.file = file.name, .message = message}),
                 {.prefix = file.key_prefix});
}

bool has_file_where(const Folder& folder,
                    const std::function<bool(const std::string& name)>& matches) {
  return std::any_of(folder.listing().begin(), folder.listing().end(),
                     [&](const FileInfo& file) { return !file.is_folder && matches(file.name); });
}

}  // namespace shardkit
