/// One key of a state dict, and the chunks that hold it.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "lib/geometry/box.hpp"
#include "lib/state_dict/path.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit {

/// Who holds one box of an entry, and where its bytes are.
struct Chunk {
  int rank = 0;
  uint32_t record = kNone;  ///< kNone in a plan, and where the index has lost the record.
  /// Either the index places a chunk in its record, by this view, or the record's header does, and
  /// this is kNone. StateDict::view_of() gives whichever applies.
  uint32_t view = kNone;
};

/// A further copy of a chunk, stored by another rank.
struct Replica {
  uint32_t of = 0;
  Chunk chunk;
};

/// What an index says of a tensor, beyond its dtype and shape.
struct TensorTraits {
  /// The dim that the source is known to be split on, where its boxes would mislead.
  std::optional<size_t> split_dim;
  /// True if each chunk is one layer's or one expert's share, which a job of any size loads by
  /// itself. A world size then deals the chunks out, since a cut through all layers would make each
  /// rank read them all.
  bool keeps_chunks = false;
  /// This field and `unwrapped` stand in for the TensorHeader that a bare record does not have.
  std::optional<Quantization> quantization;
  bool unwrapped = false;
  /// True if the tensor is each rank's flat shard, end to end, with the padding that its job
  /// needed.
  bool joined_from_ranks = false;
  bool requires_grad = false;
  bool pin_memory = false;
  /// True if its model keeps the tensor in float32, where the other weights get the 16 bits that
  /// the job casts to.
  bool is_kept_in_float32 = false;
  /// Unless this is 0, the tensor holds others end to end, each from a multiple of this number.
  /// What lies between them was never set, and nothing tells where that is.
  int64_t padded_to = 0;
  /// The class that an `unwrapped` tensor was found in, if the index tells it.
  std::string wrapper_type;
  /// Set for a tensor that a mapping made. Its chunks follow the source tensors, so they do not
  /// show how a job sharded it. The number counts the leading dims along which separate tensors,
  /// such as those of the layers, are stacked.
  std::optional<uint8_t> stacked_dims;
  /// Names the tensors that a transform made this one of, for messages.
  std::string made_from;

  friend bool operator==(const TensorTraits&, const TensorTraits&) = default;
};

/// Why all the ranks that store an entry must have the same value for it.
enum class Agreement : std::uint8_t {
  none,       ///< They need not, as far as is known. Each may have its own buffers and settings.
  parameter,  ///< It is a parameter, or an optimizer's state for one.
  counter,    ///< It counts the steps of the job, or those of one parameter.
  /// They need not: the ranks compute it alike, but may round it otherwise, and its framework takes
  /// the first copy for all.
  drifting,
};

/// A tensor or an object under one key. Each chunk has one box, of the entry's number of dims. An
/// object has one chunk, whose box has no dims. A state dict hands out only const entries.
class Entry : public EntryInfo {
 public:
  Entry() = default;
  /// The entry starts with no chunks.
  explicit Entry(EntryInfo info, const NestingPath& path = {}, const TensorTraits& traits = {});

  [[nodiscard]] const BoxList& boxes() const { return boxes_; }
  [[nodiscard]] const SharedVector<Chunk>& chunks() const { return chunks_; }
  [[nodiscard]] std::span<const Replica> replicas() const {
    return rare_ ? rare_->replicas : std::span<const Replica>();
  }
  /// The entry's nesting path, which is empty if the source records no nesting.
  [[nodiscard]] NestingPath unpack_path() const { return path_.unpack(key); }
  [[nodiscard]] bool has_path() const { return !path_.empty(); }
  /// The key before any renaming.
  [[nodiscard]] const std::string& stored_key() const {
    return rare_ && rare_->stored_key ? *rare_->stored_key : key;
  }
  [[nodiscard]] const TensorTraits& traits() const;
  /// True if the index is wrong about this entry. A finding says how, and its boxes must not be
  /// checked or used.
  [[nodiscard]] bool unusable() const { return unusable_; }

  /// The size of the whole tensor; 0 for an object or an unusable entry.
  [[nodiscard]] int64_t tensor_bytes() const;
  [[nodiscard]] int64_t box_bytes(BoxView box) const;

  /// The same entry with no chunks, and with another shape and traits.
  [[nodiscard]] Entry emptied(Shape new_shape, const TensorTraits& traits) const;
  [[nodiscard]] Entry emptied() const { return emptied(shape, traits()); }

  /// Another entry over the same chunks, as if it had been stored under `new_key`.
  [[nodiscard]] Entry copied_to(std::string new_key, const NestingPath& path) const;

  void add_chunk(BoxView box, Chunk chunk) {
    if (box.ndim() != boxes_.ndim()) throw std::logic_error("a chunk has the wrong number of dims");
    boxes_.push_back(box);
    chunks_.push_back(chunk);
  }
  /// Replaces the chunks of an entry that has no replicas. There must be one for each box.
  void set_chunks(BoxList boxes, SharedVector<Chunk> chunks);
  void add_replica(uint32_t of, Chunk chunk);
  /// Gives a stored copy, numbered as in ChunkRef, another owner or record.
  void place_copy(uint32_t copy, Chunk chunk) {
    if (copy < chunks_.size()) {
      chunks_.own(copy) = chunk;
    } else {
      own_rare().replicas.at(copy - chunks_.size()).chunk = chunk;
    }
  }

  void set_path(PackedPath path) { path_ = std::move(path); }
  void set_made_from(std::string text);
  void keep_in_float32();
  void keep_chunks();
  void mark_padded_to(int64_t elements);
  /// Changes the key and the path. stored_key() stays as it was.
  void rename(std::string new_key, const NestingPath& path);
  void mark_unusable() { unusable_ = true; }

  EntryRole role = EntryRole::unknown;
  Agreement agreement = Agreement::none;

 private:
  /// What most entries lack. A state dict can have a million, so this lies apart, and copies of an
  /// entry share it.
  struct Rare {
    std::optional<std::string> stored_key;
    std::shared_ptr<const TensorTraits> traits;
    std::vector<Replica> replicas;
  };

  // These give the entry a copy of its own to change.
  Rare& own_rare();
  TensorTraits& own_traits();

  bool unusable_ = false;
  BoxList boxes_;
  SharedVector<Chunk> chunks_;
  PackedPath path_;
  std::shared_ptr<Rare> rare_;
};

/// "float32 [4, 2]", or "an object".
[[nodiscard]] std::string describe_entry(const EntryInfo& entry);

/// The entry's path, or just its key if the source records none.
[[nodiscard]] NestingPath path_or_key(const Entry& entry);

/// One stored copy of one chunk. An entry's chunks are numbered first, then its replicas.
struct ChunkRef {
  const Entry* entry = nullptr;
  uint32_t copy = 0;

  [[nodiscard]] bool is_replica() const { return copy >= entry->chunks().size(); }
  [[nodiscard]] const Replica& replica() const {
    return entry->replicas()[copy - entry->chunks().size()];
  }
  [[nodiscard]] const Chunk& chunk() const {
    return is_replica() ? replica().chunk : entry->chunks()[copy];
  }
  [[nodiscard]] BoxView box() const { return entry->boxes()[is_replica() ? replica().of : copy]; }
  /// Whether the index places the chunk in its record, which may then hold other chunks too.
  [[nodiscard]] bool has_own_view() const { return chunk().view != kNone; }
};

template <class Visit>
void for_each_copy(const Entry& entry, const Visit& visit) {
  const size_t count = entry.chunks().size() + entry.replicas().size();
  for (uint32_t copy = 0; copy < count; ++copy) visit(ChunkRef{&entry, copy});
}

}  // namespace shardkit
