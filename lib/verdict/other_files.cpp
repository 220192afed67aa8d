#include "lib/verdict/other_files.hpp"

#include <algorithm>
#include <map>

#include "lib/base/limits.hpp"
#include "lib/base/sha256.hpp"
#include "lib/check/index_check.hpp"
#include "lib/compare/summary.hpp"
#include "lib/format/registry.hpp"
#include "lib/io/tree.hpp"

namespace shardkit {
namespace {

OtherFile as_other_file(const Inventory& step, const StepFile& file, OtherFileRole role,
                        std::string part, std::string reason) {
  return {.name = file.name,
          .role = role,
          .part = std::move(part),
          .reason = std::move(reason),
          .path = step.folder.path_of(file.name),
          .bytes = file.size};
}

void add_files_beside_pointer(const Inventory& step, const RunAround& run,
                              std::vector<OtherFile>& files) {
  for (const std::string& other : run.others) {
    // An object store knows no "..", so the way up is taken here.
    std::string folder = run.folder.path();
    std::string_view rest = other;
    for (; rest.starts_with("../"); rest.remove_prefix(3)) folder = parent_of(folder);
    const Folder parent(run.folder.shared_store(), folder);
    const std::string name = (step.is_one_file ? "" : "../") + other;
    const auto add = [&](const std::string& beneath, int64_t bytes) {
      files.push_back({.name = name + beneath,
                       .role = OtherFileRole::unread,
                       .reason = "it lies in the run, and is no part of the step",
                       .path = parent.path_of(rest) + beneath,
                       .bytes = bytes});
    };
    const std::optional<FileInfo> info = parent.store().stat(parent.path_of(rest));
    if (!info) throw_vanished(parent.path_of(rest));
    if (!info->is_folder) {
      add("", info->size);
      continue;
    }
    for (const FileInfo& file : files_in(list_tree(parent.subfolder(rest)))) {
      add("/" + file.name, file.size);
    }
  }
}

/// The files in which the part's reader found values that it gave no key, each with the reason.
std::map<std::string, std::string> files_with_keyless_values(const Checkpoint& checkpoint,
                                                             const Part& part,
                                                             const PartView& view) {
  std::map<std::string, std::string> reasons;
  for (const auto& [finding, scope] : view.shown->findings()) {
    if (!has_code(finding, Code::unread)) continue;
    if (finding.key && view.stored->find(*finding.key) != nullptr) continue;
    if (scope.is_everything() && names_wanted_keys(checkpoint.options())) continue;
    if (finding.file && checkpoint.inventory().find_file(part.prefix + *finding.file) != nullptr) {
      reasons.try_emplace(part.prefix + *finding.file, finding.message);
    } else {
      for (const std::string& name : part.files) reasons.try_emplace(name, finding.message);
    }
  }
  return reasons;
}

/// Reads a file from its start, in blocks of which two fit the memory.
class BlockReader {
 public:
  BlockReader(const Store& store, const std::string& path, const Runtime& runtime)
      : content_(store.open(path)), runtime_(runtime) {
    if (!content_) throw_vanished(path);
  }

  /// The block is empty at the end of the file.
  std::string_view next() {
    constexpr int64_t kBlockBytes = 8 * kMiB;
    runtime_.check_cancelled();
    block_.resize(std::min(
        {kBlockBytes, std::max(runtime_.memory_bytes / 2, kKiB), content_->size() - offset_}));
    content_->read(offset_, block_);
    offset_ += std::ssize(block_);
    return block_;
  }

 private:
  std::shared_ptr<const Readable> content_;
  const Runtime& runtime_;
  std::string block_;
  int64_t offset_ = 0;
};

/// Only the tensors count, since a writer spells the rest of such a file anew. Returns nothing for
/// a file that does not hold whole tensors by itself.
std::optional<std::string> digest_of_tensors_in(const Inventory& step, const OtherFile& file,
                                                const Runtime& runtime) {
  const std::string name = name_of(file.path);
  const Location location{.path = file.path,
                          .folder = Folder(step.folder.shared_store(), parent_of(file.path),
                                           {.name = name, .size = file.bytes}),
                          .file = name,
                          .format = registry().first_with_role(name, FileRole::whole)};
  if (location.format == nullptr) return std::nullopt;
  const auto state_dict = read_part(location, PartRole::training_state, runtime);
  Findings findings = check_index(*state_dict, runtime);
  if (!findings.take_out(Code::gap).empty()) return std::nullopt;
  std::vector<EntrySummary> summaries;
  with_path_context(*state_dict, [&] {
    findings.require_no_errors();
    summaries = summarize_entries(*state_dict, {.digests = true}, runtime, findings);
  });
  std::map<std::string_view, std::string_view> by_key;
  for (const Entry& entry : state_dict->entries()) {
    const std::optional<std::string>& digest = summaries[state_dict->position_of(entry)].sha256;
    if (digest) by_key[entry.key] = *digest;
  }
  Sha256 hash;
  for (const auto& [key, digest] : by_key) hash.add(fmt::format("{} {}\n", digest, key));
  return hash.finish();
}

}  // namespace

std::string_view to_string(OtherFileRole role) {
  switch (role) {
    case OtherFileRole::side: return "side";
    case OtherFileRole::unread: return "unread";
    case OtherFileRole::per_rank: return "per_rank";
    case OtherFileRole::second_copy: return "second_copy";
    case OtherFileRole::working_copy: return "working_copy";
    case OtherFileRole::part: break;
  }
  return "part";
}

std::vector<OtherFile> files_outside_parts(const Inventory& step) {
  std::vector<OtherFile> files;
  for (const StepFile& file : step.files) {
    if (file.role == StepFile::Role::side) {
      files.push_back(as_other_file(step, file, OtherFileRole::side, "", file.reason));
    } else if (file.role == StepFile::Role::spare || file.role == StepFile::Role::unread) {
      files.push_back(as_other_file(step, file, OtherFileRole::unread, "", file.reason));
    }
  }
  if (step.run) add_files_beside_pointer(step, *step.run, files);
  return files;
}

std::vector<OtherFile> files_beyond_entries(const Checkpoint& checkpoint, const Part& part,
                                            const PartView& view) {
  const Inventory& step = checkpoint.inventory();
  std::vector<OtherFile> files;
  const auto add = [&](const std::string& name, OtherFileRole role, std::string reason) {
    if (const StepFile* file = step.find_file(name)) {
      files.push_back(as_other_file(step, *file, role, part.name, std::move(reason)));
    }
  };
  if (!view.shown) {
    for (const std::string& name : part.files) add(name, OtherFileRole::unread, view.refusal);
    return files;
  }
  const auto keyless = files_with_keyless_values(checkpoint, part, view);
  for (const auto& [name, reason] : keyless) add(name, OtherFileRole::unread, reason);
  if (names_wanted_keys(checkpoint.options())) return files;

  const Origin& origin = view.stored->origin();
  for (const std::string& name : origin.carried_files) {
    if (keyless.contains(part.prefix + name)) continue;
    add(part.prefix + name, OtherFileRole::per_rank, "it holds one rank's own state");
  }
  // A second copy of the weights would bring back the keys that the options leave out.
  if (part.is_one_file || view.shown->entries().size() < view.stored->entries().size()) {
    return files;
  }
  std::map<std::string, OtherFileRole> copies;
  for (const std::string& name : origin.partly_read_files) {
    copies[name] = OtherFileRole::second_copy;
  }
  for (const WorkingCopy& copy : view.stored->working_copies()) {
    copies[view.stored->file_of(copy.weights.chunks().at(0)).name] = OtherFileRole::working_copy;
  }
  for (const auto& [name, role] : copies) {
    if (keyless.contains(part.prefix + name)) continue;
    add(part.prefix + name, role,
        role == OtherFileRole::working_copy ? "it holds a working copy of the weights"
                                            : "it holds tensors besides the entries");
  }
  return files;
}

OtherFile only_file_of(const Part& part) {
  return {.name = part.name,
          .role = OtherFileRole::part,
          .part = part.name,
          .reason = "it is a part",
          .path = part.location.path,
          .bytes = part.bytes};
}

std::string digest_of_bytes(const Store& store, const std::string& path, const Runtime& runtime) {
  BlockReader reader(store, path, runtime);
  Sha256 hash;
  for (std::string_view block = reader.next(); !block.empty(); block = reader.next()) {
    hash.add(block);
  }
  return hash.finish();
}

std::string digest_of_file(const Inventory& step, const OtherFile& file, const Runtime& runtime) {
  if (is_second_copy(file)) {
    if (auto digest = digest_of_tensors_in(step, file, runtime)) return std::move(*digest);
  }
  return digest_of_bytes(step.folder.store(), file.path, runtime);
}

bool have_same_bytes(const Inventory& a, const OtherFile& of_a, const Inventory& b,
                     const OtherFile& of_b, const Runtime& runtime) {
  BlockReader a_reader(a.folder.store(), of_a.path, runtime);
  BlockReader b_reader(b.folder.store(), of_b.path, runtime);
  while (true) {
    const std::string_view block = a_reader.next();
    if (block != b_reader.next()) return false;
    if (block.empty()) return true;
  }
}

}  // namespace shardkit
