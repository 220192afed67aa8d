/// Reading the files that have the module, the names and shapes, and the counters.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "formats/deepspeed/saved_job.hpp"
#include "formats/torch_save/importer.hpp"

namespace shardkit::deepspeed {

/// Adds what the model files hold to the checkpoint: frozen parameters, buffers and the engine's
/// own values. The trained parameters are for the caller to add, from the master weights.
class ModelFiles {
 public:
  ModelFiles(StateDictBuilder& builder, SavedJob& job) : builder_(builder), job_(job) {}

  /// Fills in the parameters of the job's groups, and the frozen ones. Returns false if a file
  /// could not be read. Where the job's world size is 0, it is taken from the first file.
  bool read();

  /// Adds each tied name as a second entry over the same chunks. The trained parameters must have
  /// been added before.
  void add_tied_names();

  /// The keys of the module's state dict.
  [[nodiscard]] const std::vector<std::string>& module_keys() const { return module_keys_; }

 private:
  void read_first(torch_save::Importer& importer);
  void read_frozen(torch_save::Importer& importer, int rank);
  void read_groups(torch_save::Importer& importer);
  void read_module(torch_save::Importer& importer);

  StateDictBuilder& builder_;
  SavedJob& job_;
  std::vector<std::string> module_keys_;
  std::vector<std::pair<std::string, std::string>> tied_;  ///< Each alias, and its first name.
};

/// The position of the entry for a parameter's `state`, or for its weights if that is empty.
size_t declare_param(StateDictBuilder& builder, const Param& param, const std::string& state,
                     DType dtype);

}  // namespace shardkit::deepspeed
