/// The changes that transforms make to the record of an object. RecordParser describes them.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "formats/pickle/value.hpp"
#include "lib/io/readable.hpp"

namespace shardkit::torch_save {

/// The lists `params` and `param_names` of an optimizer's groups. `value` is the optimizer's state
/// dict, its list of groups, or one of those lists itself.
[[nodiscard]] std::vector<pickle::Value> parameter_lists(pickle::Value value);

[[nodiscard]] std::vector<std::string> list_parameter_names(const Readable& record);

[[nodiscard]] std::shared_ptr<const Readable> rename_parameters(
    const std::shared_ptr<const Readable>& record,
    const std::map<std::string, std::string, std::less<>>& new_names);

[[nodiscard]] std::shared_ptr<const Readable> blank_unviewed_bytes(
    const std::shared_ptr<const Readable>& record);

}  // namespace shardkit::torch_save
