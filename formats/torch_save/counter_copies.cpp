#include "formats/torch_save/counter_copies.hpp"

#include <cmath>

#include "formats/pickle/access.hpp"
#include "lib/base/crc.hpp"
#include "lib/format/agreement.hpp"
#include "lib/numeric/element_values.hpp"

namespace shardkit::torch_save {

std::optional<double> CounterCopies::add(Importer& importer, std::string counter,
                                         pickle::Value value) {
  constexpr size_t kCopyCost = 64;
  const std::optional<double> number = number_of(importer.archive(), value);
  if (!number || std::isnan(*number)) return std::nullopt;
  importer.archive().budget().spend(kCopyCost + counter.size());
  builder_.add_counter_copy({std::move(counter), importer.file().name, *number});
  return number;
}

void CounterCopies::add_all(Importer& importer, const std::string& prefix) {
  add_within(importer, prefix, importer.archive().root(), /*depth=*/0);
}

void CounterCopies::add_within(Importer& importer, const std::string& key, pickle::Value value,
                               int depth) {
  // A job's counters lie near the top, and a dict may hold itself.
  constexpr int kMostDepth = 2;
  const pickle::Values* items = pickle::mapping_items(value);
  if (items == nullptr) {
    if (counts_steps_of_job(key)) add(importer, key, value);
    return;
  }
  for (size_t i = 0; depth < kMostDepth && i < items->size(); i += 2) {
    const pickle::Value name = (*items)[i];
    importer.archive().budget().spend(1);
    if (!name.is(pickle::Kind::text)) continue;
    importer.archive().budget().spend(name.text().size());
    add_within(importer, key + "." + std::string(name.text()), (*items)[i + 1], depth + 1);
  }
}

std::optional<double> CounterCopies::number_of(Archive& archive, pickle::Value value) {
  if (value.is(pickle::Kind::integer)) return static_cast<double>(value.integer());
  if (value.is(pickle::Kind::real)) return value.real();
  const std::optional<PlainTensor> tensor = as_plain_tensor(value);
  if (!tensor || checked_volume(tensor->shape) != 1) return std::nullopt;
  const Checksummed storage = archive.storage(tensor->storage);
  require_view_fits(tensor->view, tensor->shape, tensor->dtype, storage.bytes.length);
  const int64_t width = element_bytes(tensor->dtype);
  const bool has_own_crc = storage.bytes.length == width && storage.crc != 0;
  const std::pair identity(tensor->dtype, storage.crc);
  if (has_own_crc && known_.contains(identity)) return known_[identity];

  const std::string element = read_for_index(
      *archive.content(), {storage.bytes.offset + tensor->view.offset * width, width});
  // The check of the storage's CRC reports this, and a flipped bit is not another save.
  if (has_own_crc && crc_of(element) != storage.crc) return std::nullopt;
  std::vector<double> numbers;
  decode_numbers(tensor->dtype, element, numbers);
  if (has_own_crc) known_[identity] = numbers[0];
  return numbers[0];
}

}  // namespace shardkit::torch_save
