/// What every format's reader does with a file that describes the checkpoint.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "formats/pickle/value.hpp"
#include "lib/model/checkpoint.hpp"

namespace shardkit {

/// What a file is, if it is one of the things that failed downloads and saves leave; else empty.
[[nodiscard]] std::string describe_impostor(const Readable& content);

/// Runs `read` on the file called `name` in the checkpoint's folder. If the file is absent
/// (`missing_code`), an impostor or at Fault, that becomes a finding, the checkpoint is marked
/// incomplete and the result is false.
bool read_index_file(Checkpoint& checkpoint, const std::string& name, Code missing_code,
                     const std::function<void(const std::shared_ptr<const Readable>&)>& read);

void report_suspect_callables(Checkpoint& checkpoint, const std::string& file,
                              std::span<const pickle::Value> globals);

}  // namespace shardkit
