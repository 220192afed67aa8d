/// A job's working weights are its master weights, rounded. Where a part stores both, they show
/// whether the ranks' files are of one save.
#pragma once

#include <memory>

#include "lib/check/one_save.hpp"
#include "lib/read/walk.hpp"

namespace shardkit {

/// Collective. Its findings are those of master_verdicts.hpp. If the data is damaged, it gives
/// none.
[[nodiscard]] SaveCheck check_master_weights(const StateDict& stored, Comparing comparing,
                                             const Runtime& runtime);

/// A state dict of just the working copies that are no entries, over the storage of `stored`.
[[nodiscard]] StateDict working_copies_of(const StateDict& stored);

/// Whether a reader has worked out whose master weights these are, so that they must be proved.
[[nodiscard]] bool has_placed_masters(const StateDict& stored);

/// Compares the master weights as a copy reads them.
class MasterWatch {
 public:
  /// `copied` reads entries of `stored`, under any keys. No record may be compressed.
  MasterWatch(const StateDict& stored, const Source& copied);
  ~MasterWatch();

  /// Takes a tile of any entry, on the thread of that worker. If the tile is of master weights,
  /// `weights` are those of its box, or empty if they have yet to be read.
  void take(int worker, const Entry& entry, const Tile& tile, std::string_view weights);

  /// Collective. If this is false, check_master_weights() tells more.
  [[nodiscard]] bool all_were_equal() const;

 private:
  struct Weights;
  std::unique_ptr<Weights> weights_;
};

}  // namespace shardkit
