/// A ZeRO job in the form that an FSDP2 job resumes from.
#pragma once

#include <optional>

#include "lib/format/portable_form.hpp"

namespace shardkit::deepspeed {

/// `stored` is what read_folder() or read_universal() made. Returns nothing if they could not read
/// all of it. Throws Fault.
[[nodiscard]] std::optional<PortableForm> make_portable_form(const StateDict& stored);

}  // namespace shardkit::deepspeed
