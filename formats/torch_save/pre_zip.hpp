/// The formats that torch.save had before the zip of PyTorch 1.6.
///
/// The pre-zip format is five pickles: a magic number, a version, facts of the system, the saved
/// value, and the keys of its storages. Each storage follows in that order, as a 64-bit count of
/// its elements and then the elements, always little-endian. There are no checksums.
#pragma once

#include <map>
#include <string_view>

#include "formats/pickle/decode.hpp"
#include "lib/io/readable.hpp"

namespace shardkit::torch_save {

struct PreZipFile {
  /// The saved value, spelled as it would be in a zip.
  pickle::Decoded decoded;
  int64_t pickle_bytes = 0;
  /// Where the elements of each storage lie in the file, by its key.
  std::map<std::string_view, ByteRange> storages;
  /// How many bytes follow the last storage. torch.load ignores them.
  int64_t trailing_bytes = 0;
};

/// Whether a file's first bytes are those of the pre-zip format, as far as they go.
[[nodiscard]] bool is_pre_zip(std::string_view head);

/// Reads the pickles and each storage's count. The result points into `document`. Throws Fault.
[[nodiscard]] PreZipFile read_pre_zip(const Readable& file, pickle::Document& document);

// The words in which a tar archive is refused.
constexpr std::string_view kTarTitle = "a tar archive";
constexpr std::string_view kTarAdvice =
    "unpack a .nemo or the like and name the checkpoint in it; if PyTorch 0.1 wrote it, load it "
    "and save it again";

/// Whether a file's first 156 bytes are those of a tar archive, as the oldest format's are.
[[nodiscard]] bool is_tar(std::string_view head);

}  // namespace shardkit::torch_save
