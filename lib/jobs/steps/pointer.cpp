#include "lib/jobs/steps/pointer.hpp"

#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"

namespace shardkit {
namespace {

/// The text without what editors and shells put around it.
std::string tag_in(std::string_view text) {
  return std::string(without_outer_blanks(without_byte_order_mark(text)));
}

/// Asks the store and not the listing, since the step may be newer than that.
std::optional<FileInfo> find_tagged(const Folder& folder, const std::string& tag) {
  // A run may have been moved or copied since a whole path was written, so only its end counts.
  const std::string last_name = name_of(tag);
  if (last_name == "." || !is_safe_path(last_name)) return std::nullopt;
  for (const std::string& name : registry().conventions.step_folders(last_name)) {
    if (std::optional<FileInfo> step = folder.store().stat(folder.path_of(name))) return step;
  }
  return std::nullopt;
}

std::optional<Pointer> read_link(const Folder& folder, const std::string& name) {
  const Store& store = folder.store();
  const std::optional<std::string> target = store.link_target(folder.path_of(name));
  if (!target) return std::nullopt;
  const std::optional<FileInfo> followed = store.stat(folder.path_of(name));
  // A download cache makes a link of every file, and so of a pointer file too.
  const bool leads_to_text =
      followed && !followed->is_folder &&
      registry().first_with_role(name_of(*target), FileRole::whole) == nullptr;
  if (leads_to_text) return std::nullopt;
  Pointer pointer{.name = name, .tag = *target, .step = followed};
  // A step beside the link goes by its own name; any other is read through the link.
  if (followed && parent_of(*target) == ".") pointer.step->name = name_of(*target);
  return pointer;
}

}  // namespace

std::optional<Pointer> read_pointer(const Folder& folder) {
  constexpr int64_t kLongestTag = 4096;
  for (const std::string_view pointer_file : registry().conventions.pointer_files) {
    const std::string name(pointer_file);
    if (std::optional<Pointer> link = read_link(folder, name)) return link;
    if (!folder.has_file(name)) continue;
    const std::string tag =
        tag_in(folder.store().glance(folder.path_of(name), kLongestTag).value_or(""));
    return Pointer{.name = name, .tag = tag, .step = find_tagged(folder, tag)};
  }
  return std::nullopt;
}

std::optional<FileInfo> follow_pointer(const Folder& folder) {
  const std::optional<Pointer> pointer = read_pointer(folder);
  if (!pointer) return std::nullopt;
  if (pointer->step) return pointer->step;
  const std::string path = printable(folder.path_of(pointer->name));
  if (pointer->tag.empty()) throw_cannot_run("{} is empty, where it should name a step", path);
  if (pointer->tag.find('\0') != std::string::npos) {
    throw_cannot_run("{} holds zero bytes, as UTF-16 does; save it as UTF-8", path);
  }
  throw_cannot_run("{} names the step {}, which is not there", path,
                   quote(shorten(pointer->tag, 60)));
}

}  // namespace shardkit
