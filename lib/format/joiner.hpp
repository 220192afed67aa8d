/// What a framework knows of its model-parallel pieces. A joiner only says where each block of each
/// piece lies in the whole model, and join_pieces() makes the state dict.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lib/base/runtime.hpp"
#include "lib/state_dict/state_dict.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {

struct ModelPiece {
  std::string file;  ///< Its name in the step.
  /// Its index is sound, and each of its entries has one chunk, which is all of it.
  std::shared_ptr<const StateDict> stored;
};

/// A box of a piece's entry, and its place in the joined entry.
struct JoinedBlock {
  size_t piece = 0;
  const Entry* source = nullptr;
  Box from;
  /// Where the box starts in the joined entry. Further dims at the front stack whole tensors.
  Shape to;
};

/// All of `source`, as all of the joined entry.
[[nodiscard]] inline JoinedBlock whole_block(size_t piece, const Entry& source) {
  return {piece, &source, whole_box(source.shape), Shape(source.shape.size())};
}

struct JoinedEntry {
  NestingPath path;
  Shape shape;
  /// There is at least one. Blocks that have the same place are replicas.
  std::vector<JoinedBlock> blocks = {};
  Agreement agreement = Agreement::drifting;
  EntryRole role = EntryRole::unknown;  ///< If it is unknown, the key tells.
};

struct JoinPlan {
  std::vector<JoinedEntry> entries;
  /// The names at the top of a piece that only describe the pieces, and so are no loss.
  std::vector<std::string> descriptions = {};
};

struct JoinRequest {
  std::span<const ModelPiece> pieces;  ///< There is at least one.
  const OpenOptions& options;
  std::span<const DataFile> own_files;  ///< As ModelRequest::own_files.
  const Runtime& runtime;
};

/// A joiner keeps no state, and any thread may call it.
class Joiner {
 public:
  virtual ~Joiner() = default;

  /// Those of a step's files that have the names of this framework's pieces.
  [[nodiscard]] virtual std::vector<std::string> find_pieces(
      std::span<const std::string> files) const = 0;

  /// For a request with one piece: whether that file is to be read as any other, since it says that
  /// the job had no further pieces.
  [[nodiscard]] virtual bool stands_alone(const JoinRequest& request) const = 0;

  /// Throws DamagedError if a piece is missing, and Error with the bare reason if nothing tells how
  /// the pieces fit.
  [[nodiscard]] virtual JoinPlan plan(const JoinRequest& request) const = 0;
};

}  // namespace shardkit
