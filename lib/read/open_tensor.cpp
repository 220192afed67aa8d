#include "lib/read/open_tensor.hpp"

#include <algorithm>

#include "lib/base/limits.hpp"
#include "lib/read/compressed_records.hpp"

namespace shardkit {

OpenTensor::OpenTensor(RecordReader& reader, ChunkRef chunk, int64_t memory_bytes, Use use)
    : reader_(reader),
      chunk_(chunk),
      record_(chunk.chunk().record),
      compressed_(reader.source().state_dict().record(record_).codec != Codec::none),
      allowed_bytes_(memory_bytes) {
  UnpackedRecords* const lender = reader.source().unpacked_records();
  if (!compressed_) {
    header_ = reader.peek_header(chunk);
    if (header_.foreign_type.empty() && header_.data.crc == 0 && header_.data.bytes.length > 0) {
      reader.source().set_state(record_, RecordState::no_checksum);
    }
  } else if (use == Use::chunks && lender != nullptr && lender->expects(record_)) {
    borrow_from(*lender);
  } else if (!start_streaming()) {
    unpack();
  }
}

bool OpenTensor::start_streaming() {
  // A small record takes less memory whole than its stream would. A record that was read ahead is
  // not streamed either, since it may be gone from memory before the stream ends.
  constexpr int64_t kLeastStreamedBytes = 256 * kKiB;
  const bool small =
      !chunk_.has_own_view() && chunk_.entry->box_bytes(chunk_.box()) < kLeastStreamedBytes;
  if (small || reader_.stored(record_).memory() != nullptr) return false;
  stream_ = reader_.open_stream(record_);
  head_.resize(kHeadBytes);
  head_.resize(stream_->pull(head_));
  std::optional<TensorHeader> header;
  if (memory_bytes() <= allowed_bytes_) header = reader_.parser_of(chunk_).read_tensor_head(head_);
  if (!header || header->data.bytes.offset + header->data.bytes.length < std::ssize(head_)) {
    return false;
  }
  require_match(reader_.source().state_dict(), chunk_, *header);
  header_ = std::move(*header);
  return true;
}

void OpenTensor::unpack() {
  if (stream_) reader_.give_back(std::move(stream_));
  unpacked_ = reader_.plain(chunk_, std::min(allowed_bytes_, kMiB));
  header_ = reader_.read_header(chunk_, *unpacked_);
  if (header_.foreign_type.empty()) reader_.verify(record_, *unpacked_, {&header_.data, 1});
}

void OpenTensor::borrow_from(UnpackedRecords& lender) {
  unpacked_ = lender.get(record_, [&](UnpackedRecord& plain) {
    reader_.decompress(chunk_, [&](std::string_view bytes) { plain.append(bytes); });
    const TensorHeader header = reader_.read_header(chunk_, plain);
    if (header.foreign_type.empty()) reader_.verify(record_, plain, {&header.data, 1});
  });
  header_ = reader_.read_header(chunk_, *unpacked_);
  lender_ = &lender;
}

void OpenTensor::note_delivered(int64_t bytes) const {
  if (lender_ != nullptr) lender_->note_delivered(record_, bytes);
}

int64_t OpenTensor::memory_bytes() const {
  if (stream_) return stream_->memory_bytes() + kHeadBytes;
  return unpacked_ && unpacked_->memory() != nullptr ? 2 * unpacked_->size() : 0;
}

void OpenTensor::read(int64_t offset, std::span<char> into) {
  if (stream_ && offset < streamed_) unpack();
  if (stream_) {
    skip_to(offset);
    pull_data(into);
  } else if (unpacked_) {
    unpacked_->read(header_.data.bytes.offset + offset, into);
  } else {
    reader_.stored(record_).read(header_.data.bytes.offset + offset, into);
  }
}

void OpenTensor::pull_data(std::span<char> into) {
  const int64_t position = header_.data.bytes.offset + streamed_;
  const size_t from_head =
      position < std::ssize(head_) ? head_.copy(into.data(), into.size(), position) : 0;
  const std::span<char> rest = into.subspan(from_head);
  if (stream_->pull(rest) < std::ssize(rest)) throw_damage("it ends inside its tensor data");
  streamed_ += std::ssize(into);
  streamed_crc_ = crc_of(view_of(into), streamed_crc_);
}

void OpenTensor::skip_to(int64_t offset) {
  while (streamed_ < offset) {
    reader_.source().runtime().check_cancelled();
    pull_data(reader_.block(offset - streamed_));
  }
}

void OpenTensor::finish() {
  if (!stream_) return;
  const ByteRange data = header_.data.bytes;
  skip_to(data.length);
  std::string tail(kHeadBytes, '\0');
  tail.resize(stream_->pull(tail));
  if (std::ssize(tail) == kHeadBytes) {
    // More may follow the data than `tail` holds, so the record has to be checked whole.
    unpack();
    return;
  }
  reader_.give_back(std::move(stream_));

  // PyTorch trusts the directory at the end, so it must say what the head said. Zeros stand in for
  // the data, which has gone by.
  Splice ends;
  ends.append(head_.substr(0, data.offset));
  ends.append(std::make_shared<Zeros>(data.length), {0, data.length});
  ends.append(std::move(tail));
  const TensorHeader whole = reader_.read_header(chunk_, ends);
  if (whole.data.bytes.offset != data.offset || whole.data.bytes.length != data.length ||
      whole.view != header_.view) {
    throw_damage("the directory at its end disagrees with its first bytes");
  }
  if (whole.data.crc != 0) require_crc(streamed_crc_, whole.data.crc);
  reader_.source().set_state(
      record_, streamed_crc_ == whole.data.crc ? RecordState::sound : RecordState::no_checksum);
}

}  // namespace shardkit
