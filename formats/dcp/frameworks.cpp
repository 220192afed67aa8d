#include "formats/dcp/frameworks.hpp"

#include <algorithm>
#include <set>

#include "lib/model/findings.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit::dcp {
namespace {

constexpr const char* kStorageMeta = "torch.distributed.checkpoint.metadata.StorageMeta";

bool names_class(const IndexExtras& extras, std::string_view part) {
  return std::any_of(extras.classes.begin(), extras.classes.end(),
                     [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

bool has_key_starting(const Checkpoint& checkpoint, std::string_view prefix) {
  return std::any_of(checkpoint.entries.begin(), checkpoint.entries.end(),
                     [&](const Entry& entry) { return entry.key.starts_with(prefix); });
}

std::string guess_pytorch(const IndexExtras& extras) {
  if (extras.classes.empty()) return "unknown";
  if (!extras.classes.contains(kStorageMeta)) {
    if (names_class(extras, "_shard.sharded_tensor")) return "PyTorch 2.0 to 2.2";
    if (!names_class(extras, "MEM_FORMAT_ENCODING")) {
      return extras.version.empty() ? "unknown" : "shardkit";
    }
    if (extras.version.empty()) return "PyTorch 2.3";
  }
  if (!extras.version.empty()) return "PyTorch 2.8 or later";
  return extras.has_save_modules ? "PyTorch 2.6 to 2.8" : "PyTorch 2.4 to 2.6";
}

std::string guess_framework(const Checkpoint& checkpoint, const IndexExtras& extras) {
  if (names_class(extras, "olmo_core")) return "OLMo-core";
  if (names_class(extras, "megatron") || extras.attribute_names.contains("mcore_data") ||
      has_key_starting(checkpoint, "common_state/shard_")) {
    return "Megatron-Core";
  }
  if (has_key_starting(checkpoint, "train_state.step")) return "torchtitan";
  return name_of(checkpoint.path).starts_with("pytorch_model_fsdp") ? "accelerate" : "";
}

std::vector<std::string> requirements(const IndexExtras& extras) {
  std::vector<std::string> needs;
  if (names_class(extras, "pathlib._local")) needs.emplace_back("Python 3.13 or later");
  if (extras.classes.contains(kStorageMeta)) needs.emplace_back("PyTorch 2.4 or later");
  std::set<std::string> packages;
  for (const std::string& name : extras.classes) packages.insert(name.substr(0, name.find('.')));
  for (const char* stock : {"torch", "pathlib", "builtins", "collections", "_codecs", "copyreg"}) {
    packages.erase(stock);
  }
  for (const std::string& package : packages) {
    if (needs.size() < 8) needs.push_back("the package " + printable(package));
  }
  return needs;
}

}  // namespace

std::string guess_writer(const Checkpoint& checkpoint, const IndexExtras& extras) {
  const std::string framework = guess_framework(checkpoint, extras);
  std::string pytorch = guess_pytorch(extras);
  if (framework.empty()) return pytorch;
  return framework + (pytorch == "shardkit" ? ", rewritten by " : " on ") + pytorch;
}

void report_compatibility(Checkpoint& checkpoint, const IndexExtras& extras) {
  if (const std::vector<std::string> needs = requirements(extras); !needs.empty()) {
    checkpoint.report(make_finding(
        Code::not_portable, {.message = "the index opens only with " + join(needs, " and ")}));
  }
  if (natural_less(kVersion, extras.version)) {
    checkpoint.report(make_finding(
        Code::newer_version,
        {.message = fmt::format("the index has DCP version {}; it was read as {}, the newest known",
                                quote(extras.version), kVersion)}));
  }
  if (has_key_starting(checkpoint, "optimizer.state.fp32_param.")) {
    checkpoint.report(make_finding(
        Code::megatron_optimizer,
        {.message = extras.attribute_names.contains("mcore_data")
                        ? "the optimizer is in Megatron's fully_sharded_model_space layout, which "
                          "Megatron-Core 0.19 cannot load"
                        : "the optimizer is in Megatron's fully_sharded_model_space layout, but "
                          "the index has no mcore_data, without which Megatron cannot load it"}));
  }
}

}  // namespace shardkit::dcp
