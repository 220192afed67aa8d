#include "formats/models/folder_fit.hpp"

#include "formats/hugging_face/config.hpp"
#include "formats/hugging_face/file_names.hpp"
#include "formats/hugging_face/hugging_face.hpp"
#include "formats/models/adapter_fit.hpp"
#include "formats/models/config_fit.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/errors.hpp"

namespace shardkit::models {
namespace {

/// Null if there is no file or it holds no JSON object, which other checks report.
Json config_to_fit(const Folder& folder) {
  constexpr int64_t kLargestConfig = 16 << 20;
  const std::shared_ptr<const Readable> file = folder.open(hugging_face::kModelConfig);
  if (!file) return {};
  try {
    const Json config = parse_json(read_all(*file, kLargestConfig));
    return config.is_object() ? config : Json();
  } catch (const Fault&) {
    return {};
  }
}

std::vector<Finding> check_adapter_file(const StateDict& stored) {
  const DataFile file{hugging_face::kAdapterConfig,
                      stored.origin().folder.open(hugging_face::kAdapterConfig)};
  std::optional<Finding> misfit;
  const std::optional<std::string> refusal = refusal_of([&] {
    if (const auto config = AdapterConfig::find({&file, 1})) {
      misfit = judge_adapter(stored, *config);
    }
  });
  if (refusal) return {make_finding(Code::unverified, {.message = *refusal})};
  return misfit ? std::vector{*misfit} : std::vector<Finding>();
}

/// Whether the library would pass over `file` for another one, as for an old pytorch_model.bin
/// beside a model.safetensors. An adapter's library is PEFT, whatever else the folder has.
bool is_passed_over(const Folder& folder, const std::string& file) {
  std::vector<std::string> chosen;
  if (refusal_of([&] { chosen = hugging_face::choose_weights(folder); })) return true;
  if (chosen.size() != 1) return true;
  const auto is_adapter = [](const std::string& name) {
    return hugging_face::library_of_file(name) == hugging_face::Library::peft;
  };
  return chosen[0] != file && (!is_adapter(file) || is_adapter(chosen[0]));
}

}  // namespace

std::vector<Finding> check_folder_fit(const StateDict& stored, bool reads_values,
                                      const Runtime& runtime) {
  using hugging_face::Library;
  const Origin& origin = stored.origin();
  if (origin.index_files.empty()) return {};
  const std::string& file = origin.index_files[0];
  const Library library = hugging_face::library_of_file(file);
  std::vector<Finding> findings;
  if (library == Library::peft) {
    findings = check_adapter_file(stored);
  } else if (library == Library::transformers ||
             hugging_face::weights_named_by(origin.folder.open(hugging_face::kModelConfig).get()) ==
                 file) {
    const Json config = config_to_fit(origin.folder);
    findings = judge_fit(stored, config);
    if (findings.empty() && reads_values) findings = judge_ties(stored, config, runtime);
  }
  const bool is_spare = !findings.empty() && is_passed_over(origin.folder, file);
  for (Finding& finding : findings) {
    finding.file = file;
    if (is_spare) finding = as_warning(finding);
  }
  return findings;
}

}  // namespace shardkit::models
