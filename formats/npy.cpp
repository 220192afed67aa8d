#include "formats/npy.hpp"

#include "lib/io/whole_file.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/region.hpp"
#include "lib/support/bytes.hpp"
#include "lib/support/limits.hpp"

namespace shardkit {
namespace {

std::string npy_type(DType dtype) {
  const DTypeTraits& traits = traits_of(dtype);
  if (npy_widens(dtype)) return traits.kind == NumberKind::complex ? "<c8" : "<f4";
  const char kind = dtype == DType::boolean ? 'b' : "fciu"[static_cast<int>(traits.kind)];
  return fmt::format("{}{}{}", traits.bytes == 1 ? '|' : '<', kind, traits.bytes);
}

std::string npy_header(DType dtype, Dims shape) {
  constexpr int64_t kFixedBytes = 10;
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{},", size);
  std::string text = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({})}}",
                                 npy_type(dtype), sizes);
  text.resize(round_up(kFixedBytes + std::ssize(text) + 1, 64) - kFixedBytes - 1, ' ');
  std::string header(kNpyMagic);
  append<std::uint16_t>(header, 1);  // version 1.0
  append(header, static_cast<std::uint16_t>(text.size() + 1));
  return header + text + "\n";
}

void write_widened(DType dtype, std::string_view elements, const Append& write) {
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

void write_npy(const Checkpoint& checkpoint, const Entry& entry, const Box& box, Shape shape,
               const std::string& path, const Runtime& runtime) {
  if (entry.dtype == DType::float4_e2m1fn_x2) shape.push_back(2);
  write_whole_file(*runtime.posix, path, [&](const Append& write) {
    write(npy_header(entry.dtype, shape));
    read_region(checkpoint, entry, box, runtime, [&](std::string_view elements) {
      npy_widens(entry.dtype) ? write_widened(entry.dtype, elements, write) : write(elements);
    });
  });
}

}  // namespace shardkit
