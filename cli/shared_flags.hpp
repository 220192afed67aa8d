/// The flags that several commands have.
#pragma once

#include "cli/console.hpp"
#include "cli/flags.hpp"
#include "shardkit/plan.hpp"

namespace shardkit::cli {

void add_key_flags(Flags& flags, OpenOptions& options);
void add_layout_flags(Flags& flags, LayoutOptions& options);
void add_resource_flags(Flags& flags, Resources& resources);
void add_output_flags(Flags& flags, Console& console);

}  // namespace shardkit::cli
