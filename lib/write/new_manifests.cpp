#include "lib/write/new_manifests.hpp"

#include <algorithm>

#include "lib/base/gather.hpp"
#include "lib/base/json.hpp"
#include "lib/base/limits.hpp"
#include "lib/verdict/checks.hpp"

namespace shardkit {
namespace {

std::string folder_of_file(const std::string& name) { return name.substr(0, name.rfind('/') + 1); }

std::string text_with_digests(const NewManifest& manifest, std::span<const std::string> digests) {
  const auto rule =
      std::ranges::find(frameworks().manifests, name_of(manifest.name), &ManifestRule::file);
  Json document = parse_json(manifest.old_text);
  Json& list = document[rule->member] = Json::object();
  for (const std::string& file : manifest.files) append_member(list, file, digests[list.size()]);
  return dump_json(document, /*indent=*/2);
}

}  // namespace

void NewManifest::follow_output(const std::set<std::string>& outputs,
                                const std::set<std::string>& written) {
  const std::string folder = folder_of_file(name);
  std::erase_if(files, [&](const std::string& file) {
    return !outputs.contains(folder + file) || folder + file == name;
  });
  for (const std::string& file : written) {
    if (folder_of_file(file) == folder) files.insert(name_of(file));
  }
}

int64_t NewManifest::size() const {
  constexpr size_t kDigestLetters = 64;
  const std::vector<std::string> digests(files.size(), std::string(kDigestLetters, '0'));
  return std::ssize(text_with_digests(*this, digests));
}

std::string NewManifest::make(const Target& target) const {
  const Runtime& runtime = target.runtime();
  std::string text;
  if (runtime.team->leads()) {
    std::vector<std::string> paths;
    for (const std::string& file : files) {
      paths.push_back(target.staged_path(folder_of_file(name) + file));
    }
    text = text_with_digests(*this,
                             digests_of_files(*make_local_store(*runtime.posix), paths, runtime));
  }
  return broadcast(*runtime.team, std::move(text));
}

std::optional<NewManifest> read_for_renewal(const Inventory& step, const StepFile& file,
                                            std::string name) {
  NewManifest manifest{.name = std::move(name)};
  for (const std::string& listed : files_with_digests(step, file)) {
    manifest.files.insert(listed.substr(folder_of_file(file.name).size()));
  }
  if (manifest.files.empty()) return std::nullopt;
  manifest.old_text = read_head(*step.folder.open_existing(file.name), limits::kJsonBytes);
  return manifest;
}

}  // namespace shardkit
