#pragma once

#include "formats/rank_files/own_names.hpp"

namespace shardkit::rank_files {

/// Adds the families whose names alone show that each rank of the set's job saved one.
void add_sibling_families(const Folder& folder, const NameGroups& groups, FileSet& set);

}  // namespace shardkit::rank_files
