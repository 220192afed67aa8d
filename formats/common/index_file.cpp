#include "formats/common/index_file.hpp"

#include "formats/pickle/suspects.hpp"
#include "lib/model/findings.hpp"
#include "lib/text/format.hpp"

namespace shardkit {

std::string describe_impostor(const Readable& content) {
  const std::string head = lower_case(read_head(content, 256));
  if (head.empty()) return "it is empty";
  if (head.starts_with("version https://git-lfs")) {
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

bool read_index_file(Checkpoint& checkpoint, const std::string& name, Code missing_code,
                     const std::function<void(const std::shared_ptr<const Readable>&)>& read) {
  Finding finding = make_finding(missing_code, {.file = name, .message = "the file is missing"});
  if (!is_safe_path(name)) {
    finding = make_finding(Code::unsafe_path,
                           {.file = name, .message = "the path leads outside the checkpoint"});
  } else if (const std::shared_ptr<const Readable> content = checkpoint.folder.open(name)) {
    try {
      read(content);
      return true;
    } catch (const Fault& fault) {
      const std::string impostor = describe_impostor(*content);
      finding = impostor.empty()
                    ? make_finding(fault.code_or(Code::bad_metadata),
                                   {.file = name, .message = fault.what()})
                    : make_finding(Code::bad_metadata, {.file = name, .message = impostor});
    } catch (const Error& error) {
      const std::string path = printable(checkpoint.folder.path_of(name));
      if (std::string_view(error.what()).find(path) != std::string_view::npos) throw;
      throw_cannot_run("{}: {}", path, error.what());
    }
  }
  checkpoint.report(std::move(finding));
  checkpoint.incomplete = true;
  return false;
}

void report_suspect_callables(Checkpoint& checkpoint, const std::string& file,
                              std::span<const pickle::Value> globals) {
  const std::vector<std::string> names = pickle::suspect_callables(globals);
  if (!names.empty()) checkpoint.report(suspect_callable_warning(file, names));
}

}  // namespace shardkit
