#include <algorithm>
#include <deque>

#include "formats/pickle/encode.hpp"
#include "formats/torch_save/records.hpp"
#include "formats/torch_save/tensor_pickle.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::torch_save {
namespace {

Frame build_frame(DType dtype, Dims sizes, std::optional<Quantization> quantization, uint32_t crc) {
  const PlainTensor tensor{.storage = {.key = "0", .location = "cpu"},
                           .dtype = dtype,
                           .shape = Shape(sizes.begin(), sizes.end()),
                           .quantization = quantization};
  zip::Layout zip;
  std::string head = zip.add_preamble(pickle::Encoder().protocol().take() + tensor_opcodes(tensor) +
                                      static_cast<char>(pickle::Op::stop));
  const size_t member =
      zip.add(tensor.storage.member_name(), volume(sizes) * element_bytes(dtype), crc);
  head += zip.header(member, crc);
  return {std::move(head), zip.directory()};
}

/// The frame of all chunks of one kind, which differ only in the two places that hold the CRC.
class FramePattern {
 public:
  FramePattern(DType dtype, Dims sizes)
      : dtype_(dtype),
        sizes_(sizes.begin(), sizes.end()),
        frame_(build_frame(dtype, sizes, std::nullopt, /*crc=*/0)) {
    const Frame other = build_frame(dtype, sizes, std::nullopt, /*crc=*/~uint32_t{0});
    crc_in_head_ = std::ranges::mismatch(frame_.head, other.head).in1 - frame_.head.begin();
    crc_in_tail_ = std::ranges::mismatch(frame_.tail, other.tail).in1 - frame_.tail.begin();
  }

  [[nodiscard]] bool fits(DType dtype, Dims sizes) const {
    return dtype == dtype_ && same_dims(sizes, sizes_);
  }

  [[nodiscard]] Frame with_crc(uint32_t crc) const {
    Frame frame = frame_;
    store(&frame.head.at(crc_in_head_), crc);
    store(&frame.tail.at(crc_in_tail_), crc);
    return frame;
  }

 private:
  DType dtype_;
  Shape sizes_;
  Frame frame_;
  size_t crc_in_head_ = 0;
  size_t crc_in_tail_ = 0;
};

}  // namespace

Frame frame_tensor(DType dtype, Dims sizes, std::optional<Quantization> quantization,
                   uint32_t crc) {
  if (quantization) return build_frame(dtype, sizes, quantization, crc);
  // Building a frame costs more than copying a small chunk, and a few shapes take turns.
  constexpr size_t kMostPatterns = 16;
  thread_local std::deque<FramePattern> recent;
  for (const FramePattern& pattern : recent) {
    if (pattern.fits(dtype, sizes)) return pattern.with_crc(crc);
  }
  if (recent.size() == kMostPatterns) recent.pop_back();
  return recent.emplace_front(dtype, sizes).with_crc(crc);
}

}  // namespace shardkit::torch_save
