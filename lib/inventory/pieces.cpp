#include "lib/inventory/pieces.hpp"

#include <algorithm>
#include <set>

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/inventory/own_files.hpp"
#include "lib/io/tree.hpp"
#include "lib/transform/join.hpp"

namespace shardkit {
namespace {

/// A piece that cannot be read, or that is a link to nothing, is named too.
std::set<std::string> names_of_pieces(const Inventory& step, const Joiner& joiner) {
  std::vector<std::string> files = step.broken_links;
  for (const StepFile& file : step.files) {
    if (!is_hidden(file.name)) files.push_back(file.name);
  }
  const std::vector<std::string> names = joiner.find_pieces(files);
  return {names.begin(), names.end()};
}

std::optional<Part> part_joined_by(const Inventory& step, const Joiner& joiner) {
  const std::set<std::string> names = names_of_pieces(step, joiner);
  if (names.empty()) return std::nullopt;
  Part joined{.name = ".", .location = {step.path, step.folder}, .joiner = &joiner};
  for (const Part& part : step.parts) {
    if (part.files.size() == 1 && names.contains(part.files[0])) {
      joined.pieces.push_back(&part);
      joined.files.push_back(part.files[0]);
      joined.bytes += part.bytes;
    } else if (part.role == PartRole::weights &&
               (!part.is_one_file || part.kind == PartKind::piece)) {
      // The step has a whole model beside the pieces, or pieces of another kind among them.
      return std::nullopt;
    }
  }
  if (std::ranges::none_of(joined.pieces, &Part::may_hold_weights)) return std::nullopt;
  joined.format = joined.pieces[0]->format;
  joined.location.format = registry().find(joined.format);
  return joined;
}

bool is_whole_in_one_chunk(const Entry& entry) {
  return entry.chunks().size() == 1 && same_dims(entry.boxes()[0].sizes(), entry.shape);
}

/// Whether the only piece is the whole model. If it cannot be read, its own part tells why.
bool needs_no_joining(const Checkpoint& checkpoint, const Part& joined, const Runtime& runtime) {
  const Part& part = *joined.pieces[0];
  if (checkpoint.find_weights() != &part) return true;
  const ModelPiece piece{part.files[0], checkpoint.stored(part).stored};
  if (!piece.stored || check_index(*piece.stored, runtime).has_errors() ||
      !std::ranges::all_of(piece.stored->entries(), is_whole_in_one_chunk)) {
    return true;
  }
  bool stands_alone = true;
  refusal_of([&] {
    stands_alone = joined.joiner->stands_alone({{&piece, 1}, checkpoint.options(), {}, runtime});
  });
  return stands_alone;
}

ModelPiece read_piece(const Checkpoint& checkpoint, const Part& part, const Part& joined,
                      const Runtime& runtime) {
  const PartView view = checkpoint.stored(part);
  if (!view.stored) throw Error(cannot_read(part, view));
  placing_damage(checkpoint.inventory(), part,
                 [&] { check_index(*view.stored, runtime).require_no_errors(); });
  if (part.format != joined.format ||
      !std::ranges::all_of(view.stored->entries(), is_whole_in_one_chunk)) {
    throw_cannot_run("{} is not stored as the framework stores a piece", printable(part.files[0]));
  }
  return {part.files[0], view.stored};
}

PartView join_parts(const Checkpoint& checkpoint, const Part& joined, const Runtime& runtime) {
  const Inventory& step = checkpoint.inventory();
  std::set<std::string> unread = names_of_pieces(step, *joined.joiner);
  for (const std::string& file : joined.files) unread.erase(file);
  if (!unread.empty()) {
    throw_cannot_run("{} cannot be read",
                     summarize_keys(std::vector(unread.begin(), unread.end())));
  }
  std::vector<ModelPiece> pieces;
  for (const Part* part : joined.pieces) {
    runtime.check_cancelled();
    pieces.push_back(read_piece(checkpoint, *part, joined, runtime));
  }
  const std::vector<DataFile> own_files = own_files_of(step, joined);
  return join_pieces({.path = step.path, .folder = step.folder}, pieces,
                     joined.joiner->plan({pieces, checkpoint.options(), own_files, runtime}));
}

}  // namespace

std::optional<Part> find_joined_part(const Checkpoint& checkpoint, const Runtime& runtime) {
  const Inventory& step = checkpoint.inventory();
  if (step.is_one_file || step.is_plan()) return std::nullopt;
  for (const auto& joiner : registry().joiners) {
    std::optional<Part> joined = part_joined_by(step, *joiner);
    if (joined && (joined->pieces.size() > 1 || !needs_no_joining(checkpoint, *joined, runtime))) {
      return joined;
    }
  }
  return std::nullopt;
}

PartView read_joined_part(const Checkpoint& checkpoint, const Part& joined,
                          const Runtime& runtime) {
  try {
    return join_parts(checkpoint, joined, runtime);
  } catch (const DamagedError&) {
    throw;
  } catch (const IoError&) {
    throw;
  } catch (const Error& reason) {
    throw_cannot_run("cannot join the model-parallel pieces in {}: {}",
                     printable(checkpoint.inventory().path), reason.what());
  }
}

}  // namespace shardkit
