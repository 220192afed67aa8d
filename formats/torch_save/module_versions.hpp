/// A module's state dict has the attribute `_metadata`, with the version of each submodule under
/// its name. A module that finds none takes its keys for those of its first version, and may reset
/// them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"

namespace shardkit::torch_save {

/// Learns from the keys of one state dict what the key flags did to its modules.
class ModuleMoves {
 public:
  /// Notes a key of the state dict, with its new name there, or with nothing if it is gone.
  void add(std::string_view key, std::optional<std::string_view> new_key);

  /// The keys and values of `_metadata` under the modules' new names, without the modules that are
  /// gone.
  [[nodiscard]] std::vector<pickle::Value> follow(const std::vector<pickle::Value>& versions,
                                                  pickle::Document& document) const;

 private:
  struct Module {
    bool has_keys_left = false;
    std::optional<std::string> new_name;
  };

  /// Returns nothing for a module that is gone.
  [[nodiscard]] std::optional<std::string> new_name_of(std::string_view name) const;

  std::map<std::string, Module, std::less<>> modules_;  ///< Those that had keys.
};

}  // namespace shardkit::torch_save
