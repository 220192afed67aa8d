/// Opening torch.save files in a store where each read waits for a server.
#pragma once

#include <string>

#include "formats/torch_save/zip_reader.hpp"
#include "lib/io/store.hpp"

namespace shardkit::torch_save {

/// Tells `zip` where its storages lie, without a request for each in turn. Where the directory
/// shows that PyTorch laid the zip out, their offsets follow from it, and are returned, since
/// nothing has read them. Else the local headers are read from `file`, many at once.
[[nodiscard]] zip::DataOffsets locate_storages_at_once(zip::Reader& zip, const Readable& file);

/// Reads the local headers of such offsets after all. Throws Fault if one disagrees.
void check_data_offsets(const Readable& file, const zip::DataOffsets& deduced);

/// Fetches the index of a remote file together with those of the next ones that are named alike,
/// since they are likely to be opened next. It reports no failure: the opening will.
void fetch_indexes_ahead(const Folder& folder, const std::string& name);

}  // namespace shardkit::torch_save
