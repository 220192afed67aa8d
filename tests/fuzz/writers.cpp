#include "tests/fuzz/writers.hpp"

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/layout/layout.hpp"
#include "shardkit/reshard.hpp"
#include "shardkit/validate.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::fuzz {
namespace {

namespace fs = std::filesystem;

using Files = std::map<std::string, std::string>;

/// A folder for one writer's output, in memory where that can be had.
class OutputFolder {
 public:
  OutputFolder()
      : path_((fs::exists("/dev/shm") ? fs::path("/dev/shm") : fs::temp_directory_path()) /
              "shardkit-fuzz-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] std::string target() const { return path_ + "/out"; }
  [[nodiscard]] int64_t entry_count() const {
    return std::distance(fs::directory_iterator(path_), fs::directory_iterator());
  }

 private:
  std::string path_;
};

Files unpack_files(std::string_view bytes) {
  Files files;
  std::map<std::string, zip::Layout> zips;
  while (bytes.starts_with(kFileMark)) {
    bytes.remove_prefix(kFileMark.size());
    const std::string_view packed = bytes.substr(0, bytes.find(kFileMark));
    bytes.remove_prefix(packed.size());
    const size_t name_end = packed.find('\n');
    if (name_end == std::string_view::npos) continue;
    const std::string_view path = packed.substr(0, name_end);
    const std::string_view content = packed.substr(name_end + 1);

    const size_t slash = path.find('/');
    const std::string name(path.substr(0, slash));
    // No folder could list such a name.
    if (!is_safe_path(name) || name == ".") continue;
    if (slash == std::string_view::npos) {
      files[name] = content;
    } else if (zips.contains(name)) {
      files[name] += zips[name].add_whole(std::string(path.substr(slash + 1)), content);
    } else {
      files[name] = zips[name].add_preamble(content);
    }
  }
  for (const auto& [name, zip] : zips) files[name] += zip.directory();
  return files;
}

/// A stride of 0, or a large world size, lets a few bytes stand for minutes of writing.
bool is_quick_to_write(const Checkpoint& source) {
  int64_t bytes = 0;
  for (const Part& part : source.inventory().parts) {
    const PartView view = source.view(part);
    if (!view.shown) continue;
    if (ranks_of(*view.shown) > 64) return false;
    for (const Entry& entry : view.shown->entries()) {
      bytes += entry.tensor_bytes();
      if (bytes > kMiB) return false;
    }
  }
  return true;
}

bool is_sound(const Checkpoint& checkpoint, const Runtime& runtime) {
  return validate(checkpoint, {.level = ValidationLevel::deep}, runtime).ok;
}

/// The digests of the weights by key, dtype and shape, so that a tensor which a writer cast or
/// padded matches no other.
std::map<std::string, std::string> digests_of(const Checkpoint& checkpoint,
                                              const Runtime& runtime) {
  std::map<std::string, std::string> digests;
  for (const EntryDetails& entry : inspect(checkpoint, {.digests = true}, runtime).entries) {
    if (!entry.sha256) continue;
    digests[fmt::format("{} {} {}", entry.key, dtype_name(entry.dtype),
                        format_shape(entry.shape))] = *entry.sha256;
  }
  return digests;
}

void require_faithful_copy(const std::map<std::string, std::string>& source_digests,
                           const std::string& target, const Runtime& runtime) {
  try {
    const auto output = open_checkpoint(target, {}, runtime);
    if (!is_sound(*output, runtime)) throw std::logic_error("a sound source gave a damaged output");
    for (const auto& [tensor, digest] : digests_of(*output, runtime)) {
      const auto wanted = source_digests.find(tensor);
      if (wanted != source_digests.end() && wanted->second != digest) {
        throw std::logic_error("a writer changed the values of " + tensor);
      }
    }
  } catch (const Error& error) {
    throw std::logic_error(fmt::format("we cannot read what we wrote: {}", error.what()));
  }
}

/// Returns whether the writer took the source. Either way it must leave nothing else behind.
bool write_into(const OutputFolder& folder, const Checkpoint& source, const WriteOptions& options,
                const Runtime& runtime) {
  bool written = true;
  try {
    if (options.format.empty()) {
      reshard(source, folder.target(), options, runtime);
    } else {
      convert(source, folder.target(), options, runtime);
    }
  } catch (const Error&) {
    written = false;
  }
  if (folder.entry_count() != (written ? 1 : 0) || fs::exists(folder.target()) != written) {
    throw std::logic_error("a writer left other files than its output");
  }
  return written;
}

bool run_each_writer(const Checkpoint& source, const Runtime& runtime) {
  // The first reshards, which keeps rank files as they are, so their editor runs too.
  const std::vector<WriteOptions> writers = {
      {.layout = {.world_size = 3}},
      {.format = "dcp", .layout = {.world_size = 2}, .dtype = DType::bfloat16, .zstd_level = 1},
      {.format = "safetensors"},
      {.format = "hf", .max_shard_bytes = 64},
      {.format = "torch"}};
  // A damaged source goes to the writers too: they may refuse it, but must not crash.
  const bool sound = is_sound(source, runtime);
  std::map<std::string, std::string> digests;
  if (sound) digests = digests_of(source, runtime);
  bool taken = false;
  for (WriteOptions options : writers) {
    // A loss would end the write before its copy.
    for (const FindingCode& code : finding_codes()) {
      if (code.is_loss) options.allow.emplace_back(code.name);
    }
    const OutputFolder folder;
    if (!write_into(folder, source, options, runtime) || !sound) continue;
    require_faithful_copy(digests, folder.target(), runtime);
    taken = true;
  }
  return taken;
}

}  // namespace

bool fuzz_writers(std::string_view bytes) {
  const Runtime runtime{{.threads = 1, .memory_bytes = 32 * kMiB}};
  try {
    const auto source = open_checkpoint(
        "/nowhere/in", {}, runtime, std::make_shared<testing::MemoryStore>(unpack_files(bytes)));
    return is_quick_to_write(*source) && run_each_writer(*source, runtime);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace shardkit::fuzz
