/// The settings of a PEFT adapter, which its tensors do not show.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/base/json.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "lib/transform/rename.hpp"

namespace shardkit::models {

/// A module is named as the model has it in memory, without kPeftPrefix. One thread at a time may
/// use a config.
class AdapterConfig {
 public:
  /// Reads adapter_config.json among `files`, or else verl's lora_train_meta.json if that has an
  /// alpha. Throws Error if the file is not what PEFT would load.
  [[nodiscard]] static std::optional<AdapterConfig> find(std::span<const DataFile> files);

  [[nodiscard]] const std::string& path() const { return path_; }
  /// The text of PEFT's own file. It is empty if the settings are from verl's, which has only a
  /// few.
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] const Json& settings() const { return settings_; }
  /// Null if the config lacks the setting.
  [[nodiscard]] Json setting(const char* name) const { return settings_.value(name, Json()); }

  /// Whether peft_type is LORA. The functions below mean nothing for other kinds of adapter.
  [[nodiscard]] bool is_lora() const { return setting("peft_type") == "LORA"; }

  [[nodiscard]] int64_t rank_of(const std::string& module) const;
  [[nodiscard]] double alpha_of(const std::string& module) const;
  /// What B A is multiplied by.
  [[nodiscard]] double scale_of(const std::string& module) const;
  /// Whether the tensor of this name lies in one of `modules_to_save`.
  [[nodiscard]] bool saves_whole(const std::string& tensor) const;
  /// Those of `modules_to_save` in which none of the tensors lies. The heads of tasks are among
  /// them only if that is so for all.
  [[nodiscard]] std::vector<std::string> unsaved_modules(
      std::span<const std::string> tensors) const;

 private:
  /// A number that regular expressions may override for some modules.
  struct ByModule {
    double usual = 0;
    std::vector<std::pair<std::shared_ptr<RenameRule>, double>> patterns;
  };

  AdapterConfig(const DataFile& file, bool is_pefts);
  [[nodiscard]] ByModule read_numbers(const char* usual, const char* patterns) const;
  [[nodiscard]] double number_for(const ByModule& numbers, const std::string& module) const;

  std::string path_;
  std::string text_;
  Json settings_;
  ByModule ranks_;
  ByModule alphas_;
};

/// For a classifier, PEFT adds all the usual names of a head to `modules_to_save`.
[[nodiscard]] inline bool is_head_of_task(std::string_view module) {
  return module == "classifier" || module == "score" || module == "pre_classifier";
}

}  // namespace shardkit::models
