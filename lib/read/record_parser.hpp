#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lib/state_dict/path.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit {

/// What a record holds when it is taken as a whole: an object, or a foreign tensor.
struct RecordContents {
  std::vector<Checksummed> members;
  std::vector<std::string> suspect_callables;
  bool has_float_tensors = false;
  bool has_quantized_tensors = false;
  /// What it takes to load the value, such as "the package x".
  std::vector<std::string> requirements;
};

/// A plain tensor that is a part of an object or of a foreign tensor.
struct InnerTensor {
  std::string name;  ///< A name for messages. It may be empty, and need not be unique.
  TensorHeader header;
};

struct InnerFloats {
  std::vector<InnerTensor> tensors;
  /// False if the record may hold floats that none of `tensors` shows.
  bool complete = true;
};

class StateDictBuilder;
struct DataFile;

/// Reads the headers of records from their plain bytes; a format supplies it. Each thread has its
/// own parser. Damage throws Fault.
class RecordParser {
 public:
  virtual ~RecordParser() = default;

  /// Parses a tensor's header, and reads little more than the record's two ends.
  virtual TensorHeader read_tensor(const Readable& record) = 0;

  /// Parses a tensor's header from the record's first bytes alone, which do not hold the CRC.
  /// Returns nothing if they do not suffice.
  virtual std::optional<TensorHeader> read_tensor_head(std::string_view head) = 0;

  virtual RecordContents read_contents(const Readable& record) = 0;

  /// The tensors of floats anywhere within the record's value.
  virtual InnerFloats find_inner_floats(const Readable& record) = 0;

  /// Adds the entries that the record's value would make if it lay at `path` in a state dict that
  /// is flattened. The content of `record` is its plain bytes.
  virtual void add_flattened(StateDictBuilder& builder, const DataFile& record,
                             const NestingPath& path) = 0;

  /// Whether two records hold equal values, however each is spelled, and whatever the bytes are
  /// that no tensor in them views.
  virtual bool same_value(const Readable& a, const Readable& b) = 0;

  /// A SHA-256 that two records share if they have the same value and the same unviewed bytes.
  /// Users save it, so it is the same in every release.
  virtual std::string value_digest(const Readable& record) = 0;

  /// An object's value, much as Python would print it, in at most `most_bytes`. Secrets are
  /// masked, be they named by its `key` or within it.
  virtual std::string value_as_text(const Readable& record, std::string_view key,
                                    size_t most_bytes) = 0;

  /// A record like that of an object, with the value that `json` spells in the object's own types.
  /// Throws a Fault, which says what is wanted, if that value is of another kind.
  virtual std::string with_value(const Readable& record, std::string_view json) = 0;

  /// The names by which an optimizer's groups in the object list their parameters. The object may
  /// also be one such list.
  virtual std::vector<std::string> parameter_names(const Readable& record) = 0;

  // These two return another record, which reads from `record`, or null if it would be the same.

  /// Gives each of parameter_names() the name that `new_names` has for it.
  virtual std::shared_ptr<const Readable> with_parameter_names(
      const std::shared_ptr<const Readable>& record,
      const std::map<std::string, std::string, std::less<>>& new_names) = 0;

  /// Puts zeros in the place of the tensor data that no tensor in the record views.
  virtual std::shared_ptr<const Readable> with_unviewed_blanked(
      const std::shared_ptr<const Readable>& record) = 0;

  /// An object's whole value as JSON text.
  virtual std::string value_as_json(const Readable& record) = 0;
};

}  // namespace shardkit
