#include "tests/toy/toy_format.hpp"

#include "formats/common/index_file.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::testing {
namespace {

constexpr std::string_view kToyMagic = "TOY1";

std::string encode_toy_header(const Entry& entry, DType dtype) {
  std::string header;
  append_sized(header, entry.key);
  append_sized(header, dtype_name(dtype));
  append(header, entry.shape.size());
  for (const int64_t size : entry.shape) append(header, size);
  return header;
}

EntryInfo take_toy_header(ByteReader& input) {
  EntryInfo info{.key = std::string(input.take_sized())};
  const std::optional<DType> dtype = find_dtype(input.take_sized());
  if (!dtype) throw_damage("{} has no dtype", quote(info.key));
  info.dtype = *dtype;
  const auto ndim = input.take<size_t>();
  for (size_t dim = 0; dim < ndim; ++dim) info.shape.push_back(input.take<int64_t>());
  return info;
}

void read_toy_tensors(StateDictBuilder& builder, uint32_t file, std::string_view bytes) {
  ByteReader input(bytes, "the toy file");
  input.take(kToyMagic.size());
  while (!input.done()) {
    Entry entry(take_toy_header(input));
    const std::string_view data = input.take(entry.tensor_bytes());
    const Record record{
        .stored = {data.data() - bytes.data(), std::ssize(data)}, .file = file, .bare = true};
    entry.add_chunk(whole_box(entry.shape),
                    {.record = builder.add_record(record),
                     .view = builder.add_view({.strides = row_major_strides(entry.shape)})});
    builder.add_entry(std::move(entry));
  }
}

class ToyFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = "toy",
            .title = "toy files",
            .description = "toy is one file of tensors.",
            .writes = WriteTraits()};
  }

  [[nodiscard]] Evidence recognize_file(const std::string& /*name*/,
                                        std::string_view head) const override {
    return starts_like_output(head) ? Evidence::content : Evidence::none;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return name.ends_with(".toy") ? FileRole::whole : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    read_index_file(
        builder, {.name = request.file}, [&](const std::shared_ptr<const Readable>& content) {
          const uint32_t file = builder.add_file({.name = request.file, .content = content});
          read_toy_tensors(builder, file, read_all(*content, kGiB));
        });
  }

  [[nodiscard]] bool starts_like_output(std::string_view head) const override {
    return head.starts_with(kToyMagic);
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    CopyPlan plan;
    const uint32_t file = plan.add_file(/*name=*/"");
    plan.append(file, std::string(kToyMagic));
    for (const Entry& entry : job.state_dict().entries()) {
      if (!entry.is_tensor) {
        throw_cannot_run("a toy file cannot hold the object {}", quote(entry.key));
      }
      const DType dtype = job.dtype(entry);
      plan.append(file, encode_toy_header(entry, dtype));
      plan.add_item(entry, dtype).boxes = whole_box_list(entry.shape);
      plan.append_slot(file, volume(entry.shape) * element_bytes(dtype));
    }
    return plan;
  }
};

}  // namespace

std::unique_ptr<Format> make_toy_format() { return std::make_unique<ToyFormat>(); }

}  // namespace shardkit::testing
