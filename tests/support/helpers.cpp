#include "tests/support/helpers.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>

#include "lib/base/bytes.hpp"
#include "lib/base/crc.hpp"
#include "lib/io/file.hpp"
#include "lib/write/write_plan.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::testing {

namespace fs = std::filesystem;

TempFolder::TempFolder() {
  // In memory where there is room, since these tests sync thousands of times.
  path_ = (fs::exists("/dev/shm") ? fs::path("/dev/shm") : fs::temp_directory_path()) /
          "shardkit-test-XXXXXX";
  if (mkdtemp(path_.data()) == nullptr) throw_errno("create", path_);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string fixture(const std::string& name) {
  return SHARDKIT_TESTS_DIR "/fixtures/" + name + "/ckpt";
}

Snapshot snapshot(const std::string& path) {
  // The library's own reader would make each file an input, which no later run would clear.
  const auto bytes_of = [](const std::string& name) {
    std::ifstream file(name, std::ios::binary);
    if (!file) throw_errno("open", name);
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return bytes.str();
  };
  if (!fs::exists(path)) return {};
  if (!fs::is_directory(path)) return {{"", bytes_of(path)}};
  Snapshot files;
  for (const fs::directory_entry& item : fs::recursive_directory_iterator(path)) {
    files[item.path().lexically_relative(path)] =
        item.is_directory() ? "(folder)" : bytes_of(item.path());
  }
  return files;
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

bool mentions(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

BoxList box_list(size_t ndim, const std::vector<Box>& boxes) {
  BoxList list(ndim);
  for (const Box& box : boxes) list.push_back(box);
  return list;
}

void for_each_cell(BoxView box, const std::function<void(const Shape&)>& visit) {
  if (box.empty()) return;
  Shape cell = box.copy().offsets;
  for (size_t dim = 1; dim > 0;) {
    visit(cell);
    for (dim = box.ndim(); dim > 0 && ++cell[dim - 1] == box.end(dim - 1); --dim) {
      cell[dim - 1] = box.begin(dim - 1);
    }
  }
}

CountingStateDict::CountingStateDict() : builder_(origin_in_memory()) {}

CountingStateDict& CountingStateDict::add(const std::string& key, const Shape& shape,
                                          const std::vector<Box>& boxes, bool transposed) {
  Entry entry({.key = key, .dtype = DType::int32, .shape = shape});
  const Shape whole_strides = row_major_strides(shape);
  for (const Box& box : boxes) {
    Shape strides =
        row_major_strides(transposed ? Shape(box.sizes.rbegin(), box.sizes.rend()) : box.sizes);
    if (transposed) std::reverse(strides.begin(), strides.end());
    std::string data(4 * volume(box.sizes), '\0');
    for_each_cell(box, [&](const Shape& cell) {
      const int64_t position =
          std::inner_product(cell.begin(), cell.end(), whole_strides.begin(), int64_t{0});
      store(&data[4 * offset_in(box, strides, cell)], static_cast<std::int32_t>(position));
    });
    Record record{.stored = {0, std::ssize(data)}, .crc = crc_of(data), .bare = true};
    record.file =
        builder_.add_file({.name = key, .content = std::make_shared<MemoryBytes>(std::move(data))});
    entry.add_chunk(box, {static_cast<int>(entry.chunks().size()), builder_.add_record(record),
                          builder_.add_view({.strides = strides})});
  }
  builder_.add_entry(std::move(entry));
  return *this;
}

StateDict read_weights(const std::string& path, const Runtime& runtime) {
  const auto checkpoint = open_checkpoint(path, {}, runtime);
  return *checkpoint->readable_view(checkpoint->weights()).shown;
}

WriteReport write_state_dict(const StateDict& source, const std::string& target,
                             const WriteOptions& options, const Runtime& runtime) {
  const Checkpoint checkpoint = checkpoint_of(source);
  const std::string format = options.format.empty() ? "dcp" : options.format;
  return run_write(convert_recipe(checkpoint, options, format), target, runtime);
}

bool counts_up(const std::string& path, const Resources& resources) {
  const auto checkpoint = open_checkpoint(path);
  const std::vector<EntryInfo> entries = list_entries(*checkpoint);
  bool all = !entries.empty();
  for (const EntryInfo& entry : entries) {
    std::vector<std::int32_t> wanted(volume(entry.shape));
    std::iota(wanted.begin(), wanted.end(), 0);
    std::vector<std::int32_t> found(wanted.size(), -1);
    read_box(*checkpoint, entry.key, whole_box(entry.shape),
             std::as_writable_bytes(std::span(found)), resources);
    all = all && found == wanted;
  }
  return all;
}

}  // namespace shardkit::testing
