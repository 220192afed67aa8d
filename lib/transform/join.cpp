#include "lib/transform/join.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/training_state.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

class PieceAssembler {
 public:
  PieceAssembler(Origin origin, std::span<const ModelPiece> pieces) : pieces_(pieces) {
    const Origin& first = pieces[0].stored->origin();
    origin.format = first.format;
    origin.likely_writer = first.likely_writer;
    origin.make_parser = first.make_parser;
    origin.world_size = 1;
    builder_.add_origin(std::move(origin));
    for (const ModelPiece& piece : pieces) {
      const std::string prefix = piece.file.substr(0, piece.file.rfind('/') + 1);
      storages_.push_back(builder_.merge_storage_of(*piece.stored, prefix));
      builder_.origin().index_files.push_back(piece.file);
      for (const IndexFinding& found : piece.stored->findings()) {
        if (!tells_of_missing_values(found.finding)) continue;
        Finding warning = found.finding;
        warning.file = piece.file;
        builder_.report(std::move(warning), {});
      }
    }
  }

  void add(const JoinedEntry& joined) {
    for (const JoinedBlock& block : joined.blocks) {
      const size_t position = builder_.declare(declared(joined, block), pieces_[block.piece].file);
      const size_t stacked_dims = joined.shape.size() - block.from.sizes.size();
      Box box{block.to, block.from.sizes};
      box.sizes.insert(box.sizes.begin(), stacked_dims, 1);
      builder_.add_chunk(position, box, chunk_of(block, stacked_dims));
    }
  }

  StateDict finish() && {
    StateDict joined = std::move(builder_).finish();
    give_roles(joined);
    return joined;
  }

 private:
  static Entry declared(const JoinedEntry& joined, const JoinedBlock& block) {
    const Entry& source = *block.source;
    TensorTraits traits = source.traits();
    if (source.is_tensor) traits.stacked_dims = joined.shape.size() - source.shape.size();
    if (!joined.shape.empty()) traits.split_dim = 0;
    Entry entry({join_path(joined.path), source.is_tensor, source.dtype, joined.shape}, joined.path,
                traits);
    entry.role = joined.role;
    entry.agreement = joined.agreement;
    return entry;
  }

  Chunk chunk_of(const JoinedBlock& block, size_t stacked_dims) {
    const ModelPiece& piece = pieces_[block.piece];
    const Entry& source = *block.source;
    if (!within_bounds(block.from, source.shape)) {
      throw_cannot_run("{} in {} is {}, and has no block {}", quote(source.key),
                       printable(piece.file), describe_entry(source), to_string(block.from));
    }
    const Chunk& stored = source.chunks().at(0);
    Chunk chunk = storages_[block.piece].renumbered(stored);
    chunk.rank = 0;
    if (stacked_dims == 0 && block.from.sizes == source.shape) return chunk;
    if (BoxView(block.from).empty()) return {};
    const bool has_view = stored.view != kNone;
    if (!source.is_tensor || (!has_view && !piece.stored->record(stored.record).bare)) {
      throw_cannot_run("{} in {} is no plain tensor, and cannot be cut", quote(source.key),
                       printable(piece.file));
    }
    View view = has_view ? piece.stored->own_view(stored)
                         : View{.strides = row_major_strides(source.shape)};
    view.offset += offset_in(whole_box(source.shape), view.strides, block.from.offsets);
    view.strides.insert(view.strides.begin(), stacked_dims, 1);
    chunk.view = builder_.add_view(std::move(view));
    return chunk;
  }

  std::span<const ModelPiece> pieces_;
  StateDictBuilder builder_;
  std::vector<AdoptedStorage> storages_;
};

/// Lists what the pieces hold beside the joined entries. A dict of which nothing is joined is named
/// as a whole, since each piece has other keys in it.
void account_for_the_rest(std::span<const ModelPiece> pieces, const JoinPlan& plan,
                          PartView& view) {
  std::unordered_set<const Entry*> used;
  std::set<std::string> joined_dicts;
  for (const JoinedEntry& joined : plan.entries) {
    for (const JoinedBlock& block : joined.blocks) {
      used.insert(block.source);
      joined_dicts.insert(path_or_key(*block.source)[0].text());
    }
  }
  std::set<std::string> descriptions;
  std::set<std::string> state;
  std::set<std::string> weights;
  TrainingState training_state;
  for (const ModelPiece& piece : pieces) {
    for (const Entry& entry : piece.stored->entries()) {
      if (used.contains(&entry) || view.stored->find(entry.key) != nullptr) continue;
      const std::string top = path_or_key(entry)[0].text();
      // A rank's share of a joined tensor may be empty.
      if (entry.is_tensor && entry.tensor_bytes() == 0 && joined_dicts.contains(top)) continue;
      const std::string label =
          top == entry.key || joined_dicts.contains(top) ? entry.key : top + ".*";
      const bool may_be_weight = entry.is_tensor && is_floating(entry.dtype) &&
                                 !entry.shape.empty() && !training_state.has(entry);
      if (std::ranges::count(plan.descriptions, top) > 0) {
        descriptions.insert(label);
      } else {
        (may_be_weight ? weights : state).insert(label);
      }
    }
  }
  view.key_actions.leave_out("they describe the pieces",
                             {descriptions.begin(), descriptions.end()});
  view.unjoined_state.assign(state.begin(), state.end());
  view.key_actions.leave_out("they are training state, and only weights are joined",
                             view.unjoined_state);
  const std::vector<std::string> others(weights.begin(), weights.end());
  view.key_actions.leave_out("nothing tells how the pieces divide them", others);
  view.losses.warn_of_keys(Code::dropped,
                           "the pieces hold these tensors beside the model, and they are left out",
                           others);
}

}  // namespace

PartView join_pieces(Origin origin, std::span<const ModelPiece> pieces, const JoinPlan& plan) {
  PieceAssembler assembler(std::move(origin), pieces);
  for (const JoinedEntry& joined : plan.entries) assembler.add(joined);
  PartView view;
  view.shown = view.stored = std::make_shared<StateDict>(std::move(assembler).finish());
  account_for_the_rest(pieces, plan, view);
  return view;
}

}  // namespace shardkit
