#include <algorithm>

#include "formats/dcp/dcp.hpp"
#include "formats/dcp/index.hpp"
#include "formats/pickle/globals.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::dcp {
namespace {

constexpr const char* kStorageMeta = "torch.distributed.checkpoint.metadata.StorageMeta";

constexpr const char* kShardkit = "shardkit";

bool names_class(const IndexExtras& extras, std::string_view text) {
  return std::any_of(extras.classes.begin(), extras.classes.end(),
                     [&](const std::string& name) { return name.find(text) != std::string::npos; });
}

bool has_key_starting(const StateDictBuilder& builder, std::string_view prefix) {
  return std::any_of(builder.entries_of_origin().begin(), builder.entries_of_origin().end(),
                     [&](const Entry& entry) { return entry.key.starts_with(prefix); });
}

/// Goes by the classes and fields that each version added. shardkit's own indexes have a version,
/// but name neither StorageMeta nor MEM_FORMAT_ENCODING.
std::optional<std::string> guess_pytorch(const IndexExtras& extras) {
  if (extras.classes.empty()) return std::nullopt;
  if (!extras.classes.contains(kStorageMeta)) {
    if (names_class(extras, "_shard.sharded_tensor")) return "PyTorch 2.0 to 2.2";
    if (!names_class(extras, "MEM_FORMAT_ENCODING")) {
      if (extras.version.empty()) return std::nullopt;
      return kShardkit;
    }
    if (extras.version.empty()) return "PyTorch 2.3";
  }
  if (!extras.version.empty()) return "PyTorch 2.8 or later";
  return extras.has_save_modules ? "PyTorch 2.6 to 2.8" : "PyTorch 2.4 to 2.6";
}

std::string guess_framework(const StateDictBuilder& builder, const IndexExtras& extras) {
  if (names_class(extras, "olmo_core")) return "OLMo-core";
  if (names_class(extras, "megatron") || extras.attribute_names.contains("mcore_data") ||
      has_key_starting(builder, "common_state/shard_")) {
    return "Megatron-Core";
  }
  if (has_key_starting(builder, "train_state.step")) return "torchtitan";
  return name_of(builder.origin().path).starts_with("pytorch_model_fsdp") ? "accelerate" : "";
}

std::vector<std::string> requirements(const IndexExtras& extras) {
  std::vector<std::string> needs = pickle::required_versions(extras.classes);
  if (extras.has_strides) {
    needs.emplace_back("a PyTorch newer than 2.14, such as 2.16");
  } else if (extras.classes.contains(kStorageMeta)) {
    needs.emplace_back("PyTorch 2.4 or later");
  }
  for (std::string& package : pickle::required_packages(extras.classes)) {
    needs.push_back(std::move(package));
  }
  return needs;
}

}  // namespace

std::optional<std::string> guess_writer(const StateDictBuilder& builder,
                                        const IndexExtras& extras) {
  const std::string framework = guess_framework(builder, extras);
  std::optional<std::string> pytorch = guess_pytorch(extras);
  if (framework.empty()) return pytorch;
  return framework + (pytorch == kShardkit ? ", rewritten by " : " on ") +
         pytorch.value_or("unknown");
}

void report_compatibility(StateDictBuilder& builder, const IndexExtras& extras) {
  if (const std::vector<std::string> needs = requirements(extras); !needs.empty()) {
    builder.report(make_finding(Code::not_portable,
                                {.message = "the index opens only with " + join(needs, " and ")}));
  }
  if (natural_less(kVersion, extras.version)) {
    builder.report(make_finding(
        Code::newer_version,
        {.message = fmt::format("the index has DCP version {}; it was read as {}, the newest known",
                                quote(extras.version), kVersion)}));
  }
  if (!extras.unknown_names.empty()) {
    builder.report(make_finding(
        Code::newer_version,
        {.message = fmt::format(
             "the index names {}, which only a fork or a PyTorch newer than 2.16 may have",
             join(extras.unknown_names, " and "))}));
  }
  const Folder& folder = builder.origin().folder;
  if (extras.attribute_names.contains("mcore_data") && folder.has_file("metadata.json") &&
      !folder.has_file("common.pt") && !has_key_starting(builder, "common_state/")) {
    builder.report(as_warning(make_finding(
        Code::missing_part,
        {.file = "common.pt",
         .message =
             "the file is missing, and Megatron loads no checkpoint without its common state"})));
  }
}

}  // namespace shardkit::dcp
