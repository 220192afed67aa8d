/// torch.save writes the whole storage of a tensor, however little of it the tensor views. The rest
/// may be the values of a key that is to be left out, so it can be replaced by zeros.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "formats/torch_save/tensor_pickle.hpp"
#include "lib/base/limits.hpp"

namespace shardkit::torch_save {

/// Runs of `length` bytes, the first at `offset`, which repeat along some dims without overlapping.
struct ByteRuns {
  struct Dim {
    int64_t size = 0;
    int64_t stride = 0;
    int64_t span = 0;  ///< From the first byte to the last, along this dim and those before it.
  };
  int64_t offset = 0;
  int64_t length = 0;
  std::vector<Dim> dims;  ///< The smallest stride comes first.
};

/// Which bytes of each storage the tensors within a value view.
class ViewedBytes {
 public:
  ViewedBytes(pickle::Value root, WorkBudget& budget);

  /// The storage, which lies at `range` of `content`, with zeros where no tensor views it. Returns
  /// null if that is sure to change nothing.
  [[nodiscard]] std::shared_ptr<const Readable> blanked(const StorageRef& storage,
                                                        std::shared_ptr<const Readable> content,
                                                        ByteRange range) const;

 private:
  std::map<std::string_view, std::vector<ByteRuns>> runs_;
  /// The storages that the value holds in some other way than through a strided tensor.
  std::set<std::string_view> held_whole_;
};

/// The CRC of a blanked storage. The storage as it was is checked first, since the new CRC would
/// hide any damage in it. Throws Fault.
[[nodiscard]] uint32_t crc_of_blanked(const Readable& blanked, const Readable& content,
                                      const Checksummed& stored);

}  // namespace shardkit::torch_save
