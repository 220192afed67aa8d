#pragma once

#include <string_view>

namespace shardkit::fuzz {

/// In an input of fuzz_writers(), each file is this mark, its name, a newline and its bytes.
inline constexpr std::string_view kFileMark = "\n==> ";

/// Opens the files in `bytes` as a checkpoint, and gives it to each writer. Files that are named
/// "NAME/data.pkl" and then "NAME/data/KEY" become one zip, NAME, with true CRCs.
/// Returns whether the checkpoint is sound and some writer took it.
bool fuzz_writers(std::string_view bytes);

}  // namespace shardkit::fuzz
