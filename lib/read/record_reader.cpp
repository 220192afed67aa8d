#include "lib/read/record_reader.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/geometry/strided.hpp"

namespace shardkit {

RecordReader::RecordReader(Source& source)
    : source_(source),
      state_dict_(source.state_dict()),
      parsers_(state_dict_.origins().size()),
      scratch_(*source.runtime().posix, source.runtime().scratch_folder) {}

RecordParser& RecordReader::parser_of(ChunkRef chunk) {
  const uint32_t number = state_dict_.file_of(chunk.chunk()).origin;
  std::unique_ptr<RecordParser>& parser = parsers_[number];
  if (!parser) {
    const Origin& origin = state_dict_.origins()[number];
    if (origin.has_only_bare_records()) {
      throw std::logic_error("a record with headers has no parser");
    }
    parser = origin.make_parser();
  }
  return *parser;
}

std::span<char> RecordReader::read_ahead(std::span<const uint32_t> records,
                                         std::span<const uint32_t> headers) {
  for (const uint32_t number : records) {
    held_.want(file_of(number), state_dict_.record(number).stored);
  }
  for (const uint32_t number : headers) {
    const Record& record = state_dict_.record(number);
    if (record.bare || record.codec != Codec::none) continue;
    const auto [offset, length] = record.stored;
    const int64_t end_bytes = std::min(kRecordEndBytes, length);
    held_.want(file_of(number), {offset, end_bytes});
    held_.want(file_of(number), {offset + length - end_bytes, end_bytes});
  }
  // The buffer is always a whole band, since only the pages that get used cost memory.
  const std::span<char> room = ahead_.get(source_.budget().band_bytes);
  try {
    return held_.fetch(room, source_.short_gap_bytes(), source_.requests());
  } catch (const Fault&) {
    // A file that is unpacked as it is read can be damaged. Each record is then read by itself, by
    // a caller that knows which key to blame.
    return room;
  }
}

const Readable& RecordReader::file_of(uint32_t record) const {
  return *state_dict_.file(state_dict_.record(record).file).content;
}

Slice RecordReader::in_file(uint32_t record) const {
  return {file_of(record), state_dict_.record(record).stored};
}

Slice RecordReader::stored(uint32_t record) const {
  const ByteRange range = state_dict_.record(record).stored;
  const char* const held = held_.find(file_of(record), range);
  return held != nullptr ? Slice({held, static_cast<size_t>(range.length)}) : in_file(record);
}

std::span<char> RecordReader::block(int64_t most_bytes) {
  const int64_t usual = source_.budget().tile_bytes / 2;
  return block_.get(usual).first(std::min(usual, most_bytes));
}

std::unique_ptr<ZstdStream> RecordReader::open_stream(uint32_t record) {
  std::unique_ptr<ZstdStream> stream = std::move(spare_stream_);
  if (!stream) {
    stream = std::make_unique<ZstdStream>(source_.budget().stream_bytes / 2,
                                          source_.budget().request_bytes);
  }
  stream->start(stored(record));
  return stream;
}

void RecordReader::decompress(ChunkRef chunk, const std::function<void(std::string_view)>& take) {
  // A chunk with a view of its own is only a part of the record's tensor.
  const int64_t limit = chunk.has_own_view()
                            ? limits::kTensorBytes
                            : limits::kObjectBytes + chunk.entry->box_bytes(chunk.box());
  std::unique_ptr<ZstdStream> stream = open_stream(chunk.chunk().record);
  const std::span<char> room = block(limit);
  while (true) {
    const int64_t count = stream->pull(room);
    if (count == 0) break;
    source_.runtime().check_cancelled();
    if (stream->position() > limit) {
      throw_damage(Code::limit, "it decompresses past the limit of {}", format_bytes(limit));
    }
    take(view_of(room.first(count)));
  }
  give_back(std::move(stream));
}

std::unique_ptr<Readable> RecordReader::plain(ChunkRef chunk, int64_t memory_bytes) {
  const uint32_t record = chunk.chunk().record;
  if (state_dict_.record(record).codec == Codec::none) {
    const Slice bytes = stored(record);
    if (bytes.size() > memory_bytes) return std::make_unique<Slice>(in_file(record));
    return std::make_unique<MemoryBytes>(bytes.read({0, bytes.size()}));
  }
  const int64_t scratch_begin = scratch_.size();
  int64_t plain_bytes = 0;
  std::string kept;
  decompress(chunk, [&](std::string_view pulled) {
    plain_bytes += std::ssize(pulled);
    // A string that grows holds up to twice its length, and more while it moves.
    if (plain_bytes <= memory_bytes / 3) {
      kept += pulled;
      return;
    }
    const int64_t offset = scratch_.size();
    scratch_.resize(scratch_begin + plain_bytes);
    scratch_.write(offset, std::array{std::string_view(kept), pulled});
    kept = {};
  });
  if (scratch_.size() == scratch_begin) return std::make_unique<MemoryBytes>(std::move(kept));
  return std::make_unique<Slice>(scratch_,
                                 ByteRange{scratch_begin, scratch_.size() - scratch_begin});
}

namespace {

void require_plain_array(const TensorHeader& header, DType dtype, int64_t elements) {
  if (header.dtype != dtype || volume(header.shape) != elements) {
    throw_damage(Code::record_mismatch, "it holds {} {}, but the index says {} elements of {}",
                 dtype_name(header.dtype), format_shape(header.shape), elements, dtype_name(dtype));
  }
  if (!is_row_major(header.shape, header.view.strides) || header.view.conjugate ||
      header.view.negate) {
    throw_damage(Code::limit, "it holds a flat array with strides or signs of its own");
  }
}

}  // namespace

void require_match(const StateDict& state_dict, ChunkRef chunk, const TensorHeader& header) {
  if (!header.foreign_type.empty()) return;
  if (chunk.has_own_view()) {
    const int64_t elements = state_dict.own_view(chunk.chunk()).within_tensor_of;
    if (elements > 0) require_plain_array(header, chunk.entry->dtype, elements);
    return;
  }
  // fully_shard can keep an empty shard in another empty shape than its box.
  const bool both_empty = chunk.box().empty() && volume(header.shape) == 0;
  if (header.dtype != chunk.entry->dtype ||
      (!both_empty && !same_dims(header.shape, chunk.box().sizes()))) {
    throw_damage(Code::record_mismatch, "it holds {} {}, but the index says {} {}",
                 dtype_name(header.dtype), format_shape(header.shape),
                 dtype_name(chunk.entry->dtype), format_shape(chunk.box().sizes()));
  }
}

TensorHeader RecordReader::read_header(ChunkRef chunk, const Readable& plain) {
  const Record& record = state_dict_.record(chunk.chunk().record);
  TensorHeader header = record.bare
                            ? TensorHeader{.data = {{0, plain.size()}, record.crc},
                                           .dtype = chunk.entry->dtype,
                                           .quantization = chunk.entry->traits().quantization,
                                           .unwrapped = chunk.entry->traits().unwrapped,
                                           .wrapper_type = chunk.entry->traits().wrapper_type}
                            : parser_of(chunk).read_tensor(plain);
  require_match(state_dict_, chunk, header);
  return header;
}

TensorHeader RecordReader::peek_header(ChunkRef chunk) {
  const uint32_t record = chunk.chunk().record;
  if (const ComputedRecord* computed = state_dict_.computed(record)) {
    return {.data = {.bytes = state_dict_.record(record).stored},
            .dtype = computed->dtype,
            .shape = computed->shape,
            .unwrapped = chunk.entry->traits().unwrapped,
            .wrapper_type = chunk.entry->traits().wrapper_type};
  }
  if (state_dict_.record(record).bare || !source_.is_shared(record)) return parse_head(chunk);
  if (std::optional<TensorHeader> kept = source_.kept_header(record)) {
    require_match(state_dict_, chunk, *kept);
    return std::move(*kept);
  }
  TensorHeader header = parse_head(chunk);
  source_.keep_header(record, header);
  return header;
}

TensorHeader RecordReader::parse_head(ChunkRef chunk) {
  const uint32_t record = chunk.chunk().record;
  if (state_dict_.record(record).codec == Codec::none) {
    const Slice whole = stored(record);
    if (whole.memory() != nullptr) return read_header(chunk, whole);
    const FileReadAhead file(file_of(record), held_);
    return read_header(chunk, Slice(file, state_dict_.record(record).stored));
  }
  std::unique_ptr<ZstdStream> stream = open_stream(record);
  const std::span<char> room = block(kHeadBytes);
  const std::string_view head = view_of(room.first(stream->pull(room)));
  give_back(std::move(stream));
  if (head.size() < room.size()) return read_header(chunk, Slice(head));
  if (std::optional<TensorHeader> header = parser_of(chunk).read_tensor_head(head)) {
    require_match(state_dict_, chunk, *header);
    return std::move(*header);
  }
  const int64_t scratch_before = scratch_.size();
  TensorHeader header = read_header(chunk, *plain(chunk, source_.budget().band_bytes));
  scratch_.resize(scratch_before);
  return header;
}

uint32_t RecordReader::crc_of_range(const Readable& bytes, ByteRange range) {
  uint32_t crc = 0;
  for (int64_t done = 0; done < range.length;) {
    source_.runtime().check_cancelled();
    const std::string_view part = bytes.peek(range.offset + done, block(range.length - done));
    crc = crc_of(part, crc);
    done += std::ssize(part);
  }
  return crc;
}

void RecordReader::verify(uint32_t record, const Readable& plain,
                          std::span<const Checksummed> members) {
  bool all_checked = true;
  for (const Checksummed& member : members) {
    const uint32_t crc = crc_of_range(plain, member.bytes);
    // A recorded CRC of 0 may mean that the writer computed none.
    if (member.crc != 0) require_crc(crc, member.crc);
    all_checked = all_checked && crc == member.crc;
  }
  source_.set_state(record, all_checked ? RecordState::sound : RecordState::no_checksum);
}

std::unique_ptr<Readable> read_whole_record(RecordReader& reader, ChunkRef chunk) {
  if (chunk.chunk().record == kNone) {
    throw_cannot_run("{} has a chunk with no record to read", quote(chunk.entry->key));
  }
  return with_file_context(reader.source().state_dict(), chunk, [&] {
    std::unique_ptr<Readable> bytes = reader.plain(chunk, reader.source().budget().band_bytes);
    reader.verify(chunk.chunk().record, *bytes,
                  reader.parser_of(chunk).read_contents(*bytes).members);
    return bytes;
  });
}

}  // namespace shardkit
