/// Looks into a file to learn which rank of which job saved it, and what it holds.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "formats/torch_save/nesting.hpp"
#include "lib/io/store.hpp"
#include "lib/layout/mesh.hpp"

namespace shardkit::rank_files {

/// The rank and the job that saved a file, as its sharded tensors tell.
struct Saver {
  int rank = 0;
  int world_size = 1;
  /// If false, the job may be larger: an older slice, or a mesh built by hand, has only some ranks.
  bool knows_world_size = false;
  /// The largest mesh in the file.
  Mesh mesh;
  /// How many ranks, from rank 0 on, hold one copy of every tensor between them.
  int replica_size = 1;
  /// The rank's coordinate on an axis of pipeline stages; 0 if there is none.
  int64_t stage = 0;
};

/// Returns nothing if no leaf is a sharded tensor that tells its rank.
[[nodiscard]] std::optional<Saver> find_saver(std::span<const torch_save::Leaf> leaves);

struct Probe {
  /// Each key of a file, and whether its value is a sharded tensor.
  using Keys = std::map<std::string, bool>;

  std::optional<Saver> saver;
  /// The keys are empty unless the file holds a state dict. Files with equal keys share them.
  const Keys* keys = nullptr;
  bool has_flat_state = false;
  /// The digest is equal for files that hold the same values. It is empty if the file has sharded
  /// tensors, or no CRCs to tell its values by.
  std::string digest;
};

/// Looks into the files of a folder, each at most once. Damage is left for the reader to report.
class Prober {
 public:
  explicit Prober(Folder folder, int threads = 1) : folder_(std::move(folder)), threads_(threads) {}

  [[nodiscard]] const Folder& folder() const { return folder_; }
  /// Replaces a view of one file by the listing of its whole folder.
  void list_folder() { folder_ = Folder(folder_.shared_store(), folder_.path()); }

  /// Judges by the start of the file alone, which does not count as opening it. A damaged file may
  /// hold shards too, unless its start plainly shows none.
  [[nodiscard]] bool may_hold_shards(const std::string& name);

  /// Decodes the file. Returns null unless it is a torch.save file that can be read.
  [[nodiscard]] const Probe* probe(const std::string& name);
  /// Decodes several files at once, for probe() to return later.
  void probe_all(std::span<const std::string> names);

  /// Lets guess_ranks() guess. The caller must then see to it that has_open_guesses() is false in
  /// the end, or else call stop_guessing() and start anew.
  void start_guessing() { may_guess_ = true; }
  /// If the first and the last of the files are of the first and the last rank of a job that had
  /// just so many, takes the others for the ranks between. That spares decoding each file twice.
  void guess_ranks(std::span<const std::string> names);
  /// Tells what reading a file has shown.
  void confirm(const std::string& name, const Saver& saver);
  [[nodiscard]] bool has_open_guesses() const;
  /// Forgets all guesses, since reading confirms only a rank and not the keys.
  void stop_guessing();

 private:
  Folder folder_;
  int threads_;
  std::map<std::string, bool> may_hold_shards_;
  std::map<std::string, std::optional<Probe>> probes_;
  std::set<Probe::Keys> distinct_keys_;
  bool may_guess_ = false;
  std::map<std::string, bool> is_confirmed_;  ///< By the name of each file that was guessed.
};

}  // namespace shardkit::rank_files
