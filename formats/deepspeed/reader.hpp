/// Reads ZeRO's files, and the universal format that DeepSpeed's ds_to_universal makes of them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "formats/deepspeed/saved_job.hpp"
#include "formats/torch_save/counter_copies.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/state_dict/builder.hpp"

namespace shardkit::deepspeed {

/// Reads ZeRO-1, 2 or 3 as named master weights and optimizer states.
void read_folder(StateDictBuilder& builder, int threads);

/// Imports a file for each rank below `rank_count()`, which may grow as the files are read. Returns
/// whether all could be read.
bool import_each_rank(StateDictBuilder& builder, int threads,
                      const std::function<int()>& rank_count,
                      const std::function<std::string(int rank)>& name_of_rank,
                      const std::function<void(torch_save::Importer&, int rank)>& read);

[[nodiscard]] bool is_universal_folder(const Folder& folder);

/// Reads the universal format, which has a folder for each parameter. The keys are those of the
/// ZeRO checkpoint that it was made from.
void read_universal(StateDictBuilder& builder);

/// Adds what the model files hold to the state dict: frozen parameters, buffers and the engine's
/// own values. The trained parameters are for the caller to add, from the master weights.
class ModelFiles {
 public:
  ModelFiles(StateDictBuilder& builder, SavedJob& job) : builder_(builder), job_(job) {}

  /// Fills in the parameters of the job's groups, and the frozen ones. Returns false if a file
  /// could not be read. Where the job's world size is 0, it is taken from the first file.
  bool read(int threads = 1);

  /// Adds each tied name as a second entry over the same chunks. The trained parameters must have
  /// been added before.
  void add_tied_names();

  /// The keys of the module's state dict.
  [[nodiscard]] const std::vector<std::string>& module_keys() const { return module_keys_; }

 private:
  void read_first(torch_save::Importer& importer);
  void read_job_size(pickle::Value root);
  void check_job_size(pickle::Value root) const;
  void read_frozen(torch_save::Importer& importer, int rank);
  void read_groups(torch_save::Importer& importer);
  void add_working_copy(torch_save::Importer& importer, const Param& param,
                        const torch_save::PlainTensor& tensor);
  void read_module(torch_save::Importer& importer);
  void add_copies(torch_save::Importer& importer, int rank);
  /// Gives a rank's item the key "@R.NAME" if it differs from rank 0's.
  void add_client_state(torch_save::Importer& importer, const std::string& name,
                        pickle::Value value, int rank);

  StateDictBuilder& builder_;
  SavedJob& job_;
  /// The ranks that the job had. Under MiCS, only the first shard group of them has files.
  int64_t job_size_ = 0;
  torch_save::CounterCopies counters_{builder_};
  std::vector<std::string> module_keys_;
  /// The items of the module that are entries as they stand, such as buffers.
  std::set<std::string> whole_in_module_;
  /// The same for the top-level items of the file.
  std::set<std::string> whole_in_root_;
  std::map<std::string, std::string> client_digests_;      ///< Those of rank 0's client state.
  std::vector<std::pair<std::string, std::string>> tied_;  ///< Each alias, and its first name.
};

/// Adds the values that ZeRO's optimizer keeps for itself in `state`. A loss scaler that has learnt
/// its scale gets keys, and all that the job's config fixes is keyless.
void add_own_values(torch_save::Importer& importer, pickle::Value state, pickle::Value ds_config,
                    int rank);

/// Adds a rank's param_groups: rank 0's as an entry, and any other's as a copy of that.
void add_param_groups(torch_save::Importer& importer, pickle::Value groups, int rank);

/// Declares the entry for a parameter's `state`, or for its weights if that is empty, and returns
/// its position.
size_t declare_param(StateDictBuilder& builder, const Param& param, const std::string& state,
                     DType dtype);

/// The master weights of one group, or one state of its optimizer.
struct FlatArray {
  struct Partition {
    int64_t length = 0;
    Chunk chunk;
  };

  std::string state;  ///< Empty for the master weights.
  DType dtype = DType::float32;
  /// Each rank's partition, which is empty if the rank lacks the array.
  std::vector<Partition> partitions;
  /// True if some partition is not a tensor of one dim and of that dtype.
  bool is_irregular = false;
  /// What stands for each rank's storage, in case the array gets no key.
  std::map<int, std::string> storages = {};
};

/// Adds an entry for each parameter of the group. If the lengths of the partitions fit no layout,
/// it adds none and returns false.
[[nodiscard]] bool place_array(StateDictBuilder& builder, const SavedJob& job,
                               const FlatGroup& group, const FlatArray& array, bool uses_muon);

}  // namespace shardkit::deepspeed
