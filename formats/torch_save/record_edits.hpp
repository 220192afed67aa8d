/// The changes that transforms make to the record of an object. RecordParser describes them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/io/readable.hpp"
#include "lib/state_dict/record.hpp"

namespace shardkit::torch_save {

class Archive;

struct StorageBytes {
  std::shared_ptr<const Readable> content;
  Checksummed data;
};

/// The storages, by their keys, whose bytes are not those of an archive's own record.
using OtherStorages = std::map<std::string_view, StorageBytes>;

/// A record of the archive's value as it is now. `record` is what the archive reads.
[[nodiscard]] std::shared_ptr<const Readable> pack_again(
    Archive& archive, const std::shared_ptr<const Readable>& record, const OtherStorages& others);

/// Puts `prefix` before the key of each storage of a whole file's archive, and adds them to
/// `renamed`. Its value may then go into that of another archive.
void rename_storages(Archive& archive, const std::string& prefix, OtherStorages& renamed);

/// The lists `params` and `param_names` of an optimizer's groups. `value` is the optimizer's state
/// dict, its list of groups, or one of those lists itself.
[[nodiscard]] pickle::Values parameter_lists(pickle::Value value);

[[nodiscard]] std::vector<std::string> list_parameter_names(const Readable& record);

[[nodiscard]] std::shared_ptr<const Readable> rename_parameters(
    const std::shared_ptr<const Readable>& record,
    const std::map<std::string, std::string, std::less<>>& new_names);

[[nodiscard]] std::shared_ptr<const Readable> blank_unviewed_bytes(
    const std::shared_ptr<const Readable>& record);

}  // namespace shardkit::torch_save
