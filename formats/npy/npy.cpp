#include "shardkit/reader.hpp"

#include <algorithm>
#include <array>

#include "lib/base/bytes.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/format/registry.hpp"
#include "lib/geometry/box.hpp"
#include "lib/numeric/element_values.hpp"

namespace shardkit {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";

char npy_kind(DType dtype) {
  if (dtype == DType::boolean) return 'b';
  switch (traits_of(dtype).kind) {
    case NumberKind::real: return 'f';
    case NumberKind::complex: return 'c';
    case NumberKind::signed_integer: return 'i';
    case NumberKind::unsigned_integer: break;
  }
  return 'u';
}

std::string npy_type(DType dtype) {
  const DTypeTraits& traits = traits_of(dtype);
  if (npy_widens(dtype)) return traits.kind == NumberKind::complex ? "<c8" : "<f4";
  return fmt::format("{}{}{}", traits.bytes == 1 ? '|' : '<', npy_kind(dtype), traits.bytes);
}

std::string npy_header(DType dtype, Dims shape) {
  // The magic, the version and the length come first. With a last newline, all is padded to 64
  // bytes.
  constexpr int64_t kFixedBytes = 10;
  constexpr int64_t kAlignment = 64;
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{},", size);
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}",
                                 npy_type(dtype), sizes);
  text.resize(round_up(kFixedBytes + std::ssize(text) + 1, kAlignment) - kFixedBytes - 1, ' ');
  std::string header(kNpyMagic);
  append<std::uint16_t>(header, 1);  // version 1.0
  append(header, static_cast<std::uint16_t>(text.size() + 1));
  return header + text + "\n";
}

void write_widened(DType dtype, std::string_view elements, const ReportFile::Append& write) {
  constexpr size_t kBlockBytes = 16 * kKiB;
  std::vector<double> numbers;
  for (size_t done = 0; done < elements.size(); done += kBlockBytes) {
    decode_numbers(dtype, elements.substr(done, kBlockBytes), numbers);
    std::string widened;
    for (const double number : numbers) append(widened, static_cast<float>(number));
    write(widened);
  }
}

}  // namespace

bool npy_widens(DType dtype) {
  const DType component = traits_of(dtype).component;
  return is_floating(dtype) && component != DType::float64 && component != DType::float32 &&
         dtype != DType::float16;
}

ReportFile claim_npy_file(const std::string& path) {
  const std::string name = lower_case(name_of(path));
  const auto ends_so = [&](const char* suffix) { return name.ends_with(suffix); };
  if (registry().names_whole_file(name) ||
      std::ranges::any_of(std::array{".npz", ".pkl", ".json", ".csv", ".txt"}, ends_so)) {
    throw_cannot_run(
        "{} is named as another format than NumPy's, which is what -o writes; end its name in "
        ".npy, "
        "or use `shardkit convert --include KEY`",
        printable(path));
  }
  return {path, kNpyMagic};
}

ReadReport write_npy(const Reader& reader, const std::string& key, const Box& box, Shape shape,
                     const ReportFile& file) {
  const DType dtype = reader.entry(key).dtype;
  if (shape.size() > limits::kDims || checked_volume(shape) != checked_volume(box.sizes)) {
    throw_cannot_run("the sizes {} make no array of shape {}", format_shape(box.sizes),
                     format_shape(shape));
  }
  // Each element is two numbers once it is widened.
  if (dtype == DType::float4_e2m1fn_x2) shape.push_back(2);
  ReadReport report;
  file.write_streamed([&](const ReportFile::Append& write) {
    write(npy_header(dtype, shape));
    report = reader.stream_box(key, box, [&](std::span<const std::byte> bytes) {
      const std::string_view elements(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      if (npy_widens(dtype)) {
        write_widened(dtype, elements, write);
      } else {
        write(elements);
      }
    });
  });
  return report;
}

}  // namespace shardkit
