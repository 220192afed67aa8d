/// What transformers knows of the class that a config names.
#pragma once

#include <map>
#include <set>

#include "lib/base/json.hpp"

namespace shardkit::models {

/// Empty if the config has none.
[[nodiscard]] std::string model_type_of(const Json& config);

/// The config, with transformers' default for each setting that it leaves out and that we know.
[[nodiscard]] Json with_defaults(const Json& config);

/// The classes of the config's model_type, but for its bare body.
[[nodiscard]] std::vector<std::string> classes_with_heads(const Json& config);

/// The name with `#` for each step that is a number.
[[nodiscard]] std::string with_numbers_blanked(std::string_view name);

/// A size that a config states, with the dotted name of the member that does.
struct StatedSize {
  std::string member;
  int64_t size = 0;
};
using StatedSizes = std::map<std::string, StatedSize, std::less<>>;

/// For each tensor, its first dims. One that the config does not state has no member.
using StatedShapes = std::map<std::string, std::vector<StatedSize>, std::less<>>;

/// All names here are those that the model has in memory.
class Architecture {
 public:
  /// Nothing if transformers has no such model_type, or if the config names code of its own.
  [[nodiscard]] static std::optional<Architecture> of(const Json& config);

  /// The attribute that holds the model's body, such as "model" or "bert". from_pretrained adds or
  /// removes it as it loads.
  [[nodiscard]] const std::string& body_prefix() const { return body_prefix_; }
  /// Whether the class is known to have a tensor of this name, with any numbers. Some settings add
  /// further tensors, so a false answer proves nothing by itself.
  [[nodiscard]] bool has_tensor(std::string_view name) const;
  /// The number of those names.
  [[nodiscard]] int64_t tensor_count() const { return std::ssize(tensors_); }
  /// Whether the class says that files may have this tensor, which it does not load.
  [[nodiscard]] bool ignores(std::string_view name) const;
  /// Whether the class is known to have no module of this dotted name, so that it never loads what
  /// lies beneath. It is false for a class whose head we do not know.
  [[nodiscard]] bool lacks_module(std::string_view name) const;
  /// The tensor that this one is tied to under the config. save_pretrained writes only that one.
  [[nodiscard]] std::optional<std::string> tied_to(std::string_view name) const;

  /// Whether the config names a class whose head we know, or the bare model.
  [[nodiscard]] bool knows_class() const { return knows_class_; }
  /// Whether the config names no class, or one that we know. Any other may keep the body anywhere.
  [[nodiscard]] bool holds_body() const { return holds_body_; }
  /// Whether the class is the body itself, so that its names have no prefix.
  [[nodiscard]] bool is_bare() const { return is_bare_; }
  /// Whether some tensors are tied only because the config says so.
  [[nodiscard]] bool has_optional_ties() const { return has_optional_ties_; }
  /// The tensor that a key fills, if it is known, once the body's prefix is added or removed.
  [[nodiscard]] std::optional<std::string> loaded_as(std::string_view key) const;
  /// The length of each list of layers, by the list's name.
  [[nodiscard]] const StatedSizes& layer_counts() const { return layer_counts_; }
  /// The rows of each tensor that has one for each token.
  [[nodiscard]] const StatedSizes& vocabulary_rows() const { return vocabulary_rows_; }
  /// The tensors that have a row for each label.
  [[nodiscard]] const std::set<std::string>& label_rows() const { return label_rows_; }
  /// The tensors that the class has under every config, with `#` for the number of a layer. It
  /// has none that can be tied.
  [[nodiscard]] const StatedShapes& certain_tensors() const { return certain_tensors_; }
  /// The tensors that from_pretrained can fill this one from. Nothing if no other is ever tied to
  /// it, or if it lies in a submodel that we do not know.
  [[nodiscard]] std::optional<std::vector<std::string>> stand_ins(const std::string& name) const;
  /// The tensors that the class can tie, and that need values of their own under the config.
  [[nodiscard]] const std::vector<std::string>& untied() const { return untied_; }

 private:
  Architecture(const Json& row, const Json& config);

  /// The name that a tensor of the class with a head has in the config's class, if that has it.
  [[nodiscard]] std::optional<std::string> own_name(const std::string& name) const;
  void add_tensors(const Json& node, const std::string& name, const Json& config);
  [[nodiscard]] bool is_in_unknown_part(std::string_view name) const;
  void add_ties(const Json& row, const Json& config);
  [[nodiscard]] StatedSizes stated_sizes(const Json& members, const Json& config) const;

  std::string body_prefix_;
  std::vector<std::string> ignored_;
  bool is_bare_ = false;
  bool knows_class_ = false;
  bool holds_body_ = false;
  bool has_optional_ties_ = false;
  /// In these two, `#` stands for each number of a name.
  std::set<std::string, std::less<>> tensors_;
  std::set<std::string, std::less<>> modules_;
  std::map<std::string, std::string, std::less<>> ties_;
  std::map<std::string, std::vector<std::string>, std::less<>> stand_ins_;
  std::vector<std::string> untied_;
  /// The submodels for which the config names another model_type than the usual one.
  std::vector<std::string> unknown_parts_;
  StatedShapes certain_tensors_;
  StatedSizes layer_counts_;
  StatedSizes vocabulary_rows_;
  std::set<std::string> label_rows_;
};

}  // namespace shardkit::models
