/// One key of a checkpoint, and the chunks that hold it.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "lib/geometry/box.hpp"
#include "lib/state_dict/packed_path.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit {

/// Who holds one box of an entry, and where its bytes are.
struct Chunk {
  int rank = 0;
  uint32_t record = kNone;  ///< None in a plan, and where the index has lost it.
  /// None if the chunk is all of the tensor in its record. StateDict::view_of() covers both cases.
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
  /// This and `unwrapped` stand in for the TensorHeader that a bare record does not have.
  std::optional<Quantization> quantization;
  bool unwrapped = false;
  /// It is a flat piece from each rank, end to end, with whatever padding that job needed.
  bool joined_from_ranks = false;
  bool requires_grad = false;
  bool pin_memory = false;
  /// The class that an `unwrapped` tensor was found in, if the index tells it.
  std::string wrapper_type;
  /// Set if its boxes are pieces of other tensors, and so no layout. Each index of this many of its
  /// first dims is then a tensor by itself, such as a layer's.
  std::optional<uint8_t> stacked_dims;
  /// For people: the tensors that a transform made it of.
  std::string made_from;
  // These two are for a writer that takes the source's own files as its pattern.
  /// The JSON text that --set gave it.
  std::string new_value;
  /// The stored key of the entry that --copy made it of.
  std::string copy_of;

  friend bool operator==(const TensorTraits&, const TensorTraits&) = default;
};

/// Each chunk has one box, of the entry's number of dims. An object has one chunk, whose box has no
/// dims. A checkpoint hands out only const entries.
class Entry : public EntryInfo {
 public:
  Entry() = default;
  /// It starts with no chunks.
  explicit Entry(EntryInfo info, NestingPath path = {}, const TensorTraits& traits = {});

  [[nodiscard]] const BoxList& boxes() const { return boxes_; }
  [[nodiscard]] const std::vector<Chunk>& chunks() const { return chunks_; }
  [[nodiscard]] const std::vector<Replica>& replicas() const { return replicas_; }
  /// Empty if the source records no nesting.
  [[nodiscard]] NestingPath unpack_path() const { return path_.unpack(key); }
  [[nodiscard]] bool has_path() const { return !path_.empty(); }
  /// The key before any renaming.
  [[nodiscard]] const std::string& stored_key() const { return stored_key_ ? *stored_key_ : key; }
  [[nodiscard]] const TensorTraits& traits() const;
  /// Its index is at fault, as a finding says, so its boxes are not to be judged or used.
  [[nodiscard]] bool unusable() const { return unusable_; }

  /// Of the whole tensor; 0 for an object or an unusable entry.
  [[nodiscard]] int64_t tensor_bytes() const;
  [[nodiscard]] int64_t box_bytes(BoxView box) const;

  /// The same entry with no chunks, and with another shape and traits.
  [[nodiscard]] Entry emptied(Shape new_shape, const TensorTraits& traits) const;
  [[nodiscard]] Entry emptied() const { return emptied(shape, traits()); }

  /// Another entry over the same chunks, as if it had been stored under `new_key`.
  [[nodiscard]] Entry copied_to(std::string new_key, NestingPath path) const;

  void reserve_chunks(size_t count);
  void add_chunk(BoxView box, Chunk chunk) {
    if (box.ndim() != boxes_.ndim()) throw std::logic_error("a chunk has the wrong number of dims");
    boxes_.push_back(box);
    chunks_.push_back(chunk);
  }
  void add_replica(uint32_t of, Chunk chunk);
  /// Gives a stored copy, numbered as in ChunkRef, another owner or record.
  void place_copy(uint32_t copy, Chunk chunk) {
    if (copy < chunks_.size()) {
      chunks_[copy] = chunk;
    } else {
      replicas_.at(copy - chunks_.size()).chunk = chunk;
    }
  }

  void set_path(PackedPath path) { path_ = std::move(path); }
  void set_made_from(std::string text);
  void set_copy_of(std::string key_of_original);
  /// The stored key stays.
  void rename(std::string new_key, NestingPath path);
  void mark_unusable() { unusable_ = true; }

 private:
  BoxList boxes_;
  std::vector<Chunk> chunks_;
  std::vector<Replica> replicas_;
  PackedPath path_;
  // Most entries have no other stored key and no traits, and a checkpoint can have a million.
  std::shared_ptr<const std::string> stored_key_;
  std::shared_ptr<const TensorTraits> traits_;
  bool unusable_ = false;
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
