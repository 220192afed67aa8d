/// Reading many values from one checkpoint, and saving them for NumPy.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "shardkit/checkpoint.hpp"
#include "shardkit/report_file.hpp"

namespace shardkit {

/// A reader checks and indexes a tensor's chunks once, so that each further read costs only as much
/// as the chunks that it touches. Any number of threads may use one reader, each read within
/// `resources`.
///
/// CRCs cover whole records. A read checks those that lie in its box whole, compressed ones, and
/// every record of up to 4 MiB that it touches; a reader reads such a record whole only once. A
/// read of a whole tensor also reads the rest of its larger records to check them. Where the tensor
/// is less than four fifths of a record, as a parameter in a flat partition is, it does so only if
/// the rest of all such records is at most 4 MiB. Keys are found as by read_box().
class Reader {
 public:
  explicit Reader(std::shared_ptr<const Checkpoint> checkpoint, const Resources& resources = {});

  /// Copies share what has been checked. A move is a copy too, so no reader is ever empty.
  Reader(const Reader&) = default;
  Reader& operator=(const Reader&) = default;
  ~Reader() = default;

  /// Whether any part lists the key. It checks nothing.
  [[nodiscard]] bool contains(const std::string& key) const;

  /// Throws DamagedError if the index has an error that concerns the key, or that may be why the
  /// key is not there. Throws Error, suggesting the nearest keys, if a sound index lacks it.
  [[nodiscard]] EntryInfo entry(const std::string& key) const;

  /// Fills `out` with the elements of `box`, row by row. `out` has exactly their size.
  ReadReport read_box(const std::string& key, const Box& box, std::span<std::byte> out) const;

  /// Gives `take` the same elements some at a time, in order and from this thread, so that a box
  /// may be larger than the memory. A wrong CRC may show only after its elements have been given.
  ReadReport stream_box(const std::string& key, const Box& box,
                        const std::function<void(std::span<const std::byte> elements)>& take) const;

  /// A read gives one copy of a value that several ranks store. This compares the copies, unless
  /// they take more than 4 MiB in all. Where they differ, it throws DamagedError if a validation
  /// would call that damage, and else warns.
  [[nodiscard]] ReadReport check_copies(const std::string& key) const;

  /// The value of an entry that is no tensor, as the JSON text that docs/json.md describes.
  [[nodiscard]] std::string object_json(const std::string& key) const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

/// Checks that an array may be written to `path`. Throws Error if another kind of file is there.
[[nodiscard]] ReportFile claim_npy_file(const std::string& path);

/// Whether NumPy lacks the dtype, so that write_npy() widens its numbers to float32, exactly.
[[nodiscard]] bool npy_widens(DType dtype);

/// Writes `box` as an array of `shape`, which has as many elements.
ReadReport write_npy(const Reader& reader, const std::string& key, const Box& box, Shape shape,
                     const ReportFile& file);

}  // namespace shardkit
