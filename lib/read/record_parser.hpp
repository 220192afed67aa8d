#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/model/record.hpp"

namespace shardkit {

/// What a record holds when it is taken as a whole: an object, or a foreign tensor.
struct RecordContents {
  std::vector<Checksummed> members;
  std::vector<std::string> suspect_callables;
  bool has_float_tensors = false;
};

/// Reads the headers of records from their plain bytes; a format supplies it. One thread uses one
/// parser. Damage throws Fault.
class RecordParser {
 public:
  virtual ~RecordParser() = default;

  /// Reads little more than the record's two ends.
  virtual TensorHeader read_tensor(const Readable& record) = 0;

  /// From the record's first bytes alone, which do not hold the CRC; nothing if they do not
  /// suffice.
  virtual std::optional<TensorHeader> read_tensor_head(std::string_view head) = 0;

  virtual RecordContents read_contents(const Readable& record) = 0;

  /// Whether two records hold equal values, however each is spelled.
  virtual bool same_value(const Readable& a, const Readable& b) = 0;

  /// An object's value, much as Python would print it, in at most `most_bytes`.
  virtual std::string value_as_text(const Readable& record, size_t most_bytes) = 0;

  /// An object's whole value as JSON text.
  virtual std::string value_as_json(const Readable& record) = 0;
};

}  // namespace shardkit
