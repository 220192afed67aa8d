#include "formats/npy.hpp"

#include <fcntl.h>

#include "lib/io/staging.hpp"
#include "lib/numeric/decode.hpp"
#include "lib/read/region.hpp"
#include "lib/support/bytes.hpp"
#include "lib/support/limits.hpp"
#include "lib/text/format.hpp"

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

}  // namespace

bool npy_widens(DType dtype) {
  const DType component = traits_of(dtype).component;
  return is_floating(dtype) && component != DType::float64 && component != DType::float32 &&
         dtype != DType::float16;
}

void write_npy(const Checkpoint& checkpoint, const Entry& entry, const Box& box, Shape shape,
               const std::string& path, const Runtime& runtime) {
  if (entry.dtype == DType::float4_e2m1fn_x2) shape.push_back(2);
  const std::string target = resolve_target(path);
  Staging staging(*runtime.posix, target);
  File file(*runtime.posix, Staging::output_for(target), O_WRONLY | O_CREAT | O_EXCL, path);
  int64_t end = 0;
  const auto write = [&](std::string_view bytes) {
    file.write(std::exchange(end, end + std::ssize(bytes)), {&bytes, 1});
  };
  write(npy_header(entry.dtype, shape));
  std::vector<double> numbers;
  read_region(checkpoint, entry, box, runtime, [&](std::string_view elements) {
    if (!npy_widens(entry.dtype)) return write(elements);
    for (size_t done = 0; done < elements.size(); done += 16 * kKiB) {
      decode_numbers(entry.dtype, elements.substr(done, 16 * kKiB), numbers);
      std::string widened;
      for (const double number : numbers) append(widened, static_cast<float>(number));
      write(widened);
    }
  });
  file.sync();
  file.close();
  staging.commit(/*replace=*/true);
}

}  // namespace shardkit
