// Holding a step to the lists of its files that its framework wrote.
#include <algorithm>

#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/verdict/checks.hpp"
#include "lib/verdict/other_files.hpp"

namespace shardkit {
namespace {

struct Listed {
  std::string manifest;
  std::string path;    ///< A file or a folder, named as from the step.
  std::string sha256;  ///< Empty if the manifest gives none.
};

void add_listed(const StepFile& file, const ManifestRule& rule, std::string_view text,
                std::vector<Listed>& all) {
  const std::string folder = file.name.substr(0, file.name.size() - rule.file.size());
  const Json root = parse_json(text);
  for (const auto& [name, value] :
       json_object(json_member(root, rule.member.c_str()), "the list")) {
    const std::string& stated =
        json_string(rule.has_digests ? value : json_member(value, "path"), "an item");
    const Listed listed{file.name, folder + (rule.has_digests ? name : stated),
                        rule.has_digests ? lower_case(stated) : ""};
    constexpr size_t kDigestLetters = 64;
    const bool is_usable = !rule.has_digests || stated.size() == kDigestLetters;
    const bool is_new =
        rule.has_digests || std::ranges::count(all, listed.path, &Listed::path) == 0;
    if (is_usable && is_new) all.push_back(listed);
  }
}

std::vector<Listed> read_manifests(const Inventory& step) {
  std::vector<Listed> all;
  for (const StepFile& file : step.files) {
    const auto rule =
        std::ranges::find(frameworks().manifests, name_of(file.name), &ManifestRule::file);
    if (rule == frameworks().manifests.end()) continue;
    // A file of this name with other contents is no manifest, and broken JSON is reported as such.
    refusal_of([&] {
      add_listed(file, *rule, read_head(*step.folder.open_existing(file.name), limits::kJsonBytes),
                 all);
    });
  }
  return all;
}

bool has_file_or_folder(const Inventory& step, const std::string& path) {
  const auto inside = std::ranges::lower_bound(step.files, path + "/", {}, &StepFile::name);
  return step.find_file(path) != nullptr ||
         (inside != step.files.end() && inside->name.starts_with(path + "/"));
}

}  // namespace

std::vector<std::string> files_with_digests(const Inventory& step, const StepFile& manifest) {
  std::vector<std::string> names;
  for (const Listed& listed : read_manifests(step)) {
    if (listed.manifest == manifest.name && !listed.sha256.empty()) names.push_back(listed.path);
  }
  return names;
}

void check_listed_paths(const Inventory& step, Findings& findings) {
  for (const Listed& listed : read_manifests(step)) {
    if (has_file_or_folder(step, listed.path)) continue;
    findings.add(make_finding(
        Code::missing_file,
        {.file = listed.path,
         .message = fmt::format("it is missing, and {} lists it", printable(listed.manifest))}));
  }
}

std::vector<std::string> digests_of_files(const Store& store, std::span<const std::string> paths,
                                          const Runtime& runtime) {
  std::vector<std::string> digests(paths.size());
  if (paths.empty()) return digests;
  const int threads = std::max(
      thread_count(runtime),
      request_policy(store.requests_at(parent_of(paths[0])).latency, runtime.threads).streams);
  Runtime of_thread = runtime;
  of_thread.memory_bytes /= threads;
  parallel_for(paths.size(), threads,
               [&](int, size_t i) { digests[i] = digest_of_bytes(store, paths[i], of_thread); });
  return digests;
}

void check_listed_digests(const Inventory& step, const Runtime& runtime, Findings& findings) {
  std::vector<Listed> files = read_manifests(step);
  std::erase_if(files, [&](const Listed& listed) {
    return listed.sha256.empty() || step.find_file(listed.path) == nullptr;
  });
  std::vector<std::string> paths;
  for (const Listed& listed : files) paths.push_back(step.folder.path_of(listed.path));
  const std::vector<std::string> digests = digests_of_files(step.folder.store(), paths, runtime);
  for (size_t i = 0; i < files.size(); ++i) {
    if (digests[i] == files[i].sha256) continue;
    findings.add(
        make_finding(Code::checksum,
                     {.file = files[i].path,
                      .message = fmt::format("the file does not have the SHA-256 that {} gives it",
                                             printable(files[i].manifest))}));
  }
}

}  // namespace shardkit
