/// The flags that several commands have.
#pragma once

#include "cli/console.hpp"
#include "cli/flags.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::cli {

void add_key_flags(Flags& flags, OpenOptions& options);
/// The flags that decide what a write holds, which `plan` takes too: the layout, the keys, the
/// dtype and the compression.
void add_content_flags(Flags& flags, OpenOptions& open, WriteOptions& options);
void add_keep_format_flag(Flags& flags, WriteOptions& options);
void add_resource_flags(Flags& flags, Resources& resources);
void add_output_flags(Flags& flags, Console& console);

}  // namespace shardkit::cli
