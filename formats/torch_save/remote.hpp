/// Opening torch.save files in a store where each read waits for a server.
#pragma once

#include <string>

#include "formats/torch_save/zip_reader.hpp"
#include "lib/io/store.hpp"

namespace shardkit::torch_save {

/// Tells `zip` where its storages lie, without one request after another. If the directory shows
/// that PyTorch laid the zip out, the offsets are deduced from it and returned, for a later
/// check_data_offsets(). Otherwise the local headers are read from `file`, many at once.
[[nodiscard]] zip::DataOffsets locate_storages_at_once(zip::Reader& zip, const Readable& file);

/// Reads the local headers of the deduced offsets. Throws Fault if one disagrees.
void check_data_offsets(const Readable& file, const zip::DataOffsets& deduced);

/// Call it before opening `count` files from `first` on, with `threads` cores. Returns how many to
/// open at once: more in a slow store, and fewer if their pickles would fill the memory. Damage is
/// left for the opening to report.
[[nodiscard]] int prepare_to_open(const Folder& folder, const std::string& first, size_t count,
                                  int threads);

}  // namespace shardkit::torch_save
