/// example SRC DST: checks a checkpoint, reshards it for two ranks, and proves the copy equal.
#include <shardkit/compare.hpp>
#include <shardkit/reshard.hpp>
#include <shardkit/validate.hpp>

#include <iostream>

namespace {

void print_first_elements(const shardkit::Checkpoint& checkpoint) {
  for (const shardkit::EntryInfo& entry : shardkit::list_entries(checkpoint)) {
    if (!entry.is_tensor || entry.dtype != shardkit::DType::float32 || entry.shape.size() != 2) {
      continue;
    }
    float first = 0;
    shardkit::read_box(checkpoint, entry.key, {.offsets = {0, 0}, .sizes = {1, 1}},
                       std::as_writable_bytes(std::span(&first, 1)));
    std::cout << entry.key << "[0, 0] = " << first << '\n';
  }
}

int copy_for_two_ranks(const char* source_path, const char* target_path) {
  const auto source = shardkit::open_checkpoint(source_path);
  const shardkit::ValidationReport report = shardkit::validate(*source);
  if (!report.ok) {
    std::cerr << report.findings[0].code << ": " << report.findings[0].message << '\n';
    return 1;
  }
  print_first_elements(*source);

  const shardkit::LayoutOptions layout{.world_size = 2};
  std::cout << "rank 0 writes " << shardkit::make_plan(*source, layout).ranks[0].size()
            << " items\n";
  shardkit::reshard(*source, target_path, {.layout = layout});

  const auto differences =
      shardkit::compare(*source, *shardkit::open_checkpoint(target_path), {.values = true});
  std::cout << differences.size() << " differences\n";
  return differences.empty() ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc == 3) return copy_for_two_ranks(argv[1], argv[2]);
    std::cerr << "usage: example SRC DST\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
  return 2;
}
