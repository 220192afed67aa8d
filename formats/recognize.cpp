#include "formats/recognize.hpp"

#include <algorithm>

#include "formats/common/index_file.hpp"
#include "formats/dcp/reader.hpp"
#include "formats/deepspeed/reader.hpp"
#include "formats/rank_files/names.hpp"
#include "formats/rank_files/reader.hpp"
#include "formats/safetensors/header.hpp"
#include "formats/safetensors/hugging_face.hpp"
#include "formats/safetensors/reader.hpp"
#include "formats/torch_save/archive.hpp"
#include "formats/torch_save/importer.hpp"
#include "lib/plan/plan_file.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"

namespace shardkit {
namespace {

using Reader = std::function<void(Checkpoint&)>;

template <class Matches>
std::vector<std::string> files_where(const Folder& folder, const Matches& matches) {
  std::vector<std::string> names;
  for (const FileInfo& file : folder.listing()) {
    if (!file.is_folder && matches(file.name)) names.push_back(file.name);
  }
  return names;
}

bool is_weight_index(const std::string& name) {
  return name.ends_with(".safetensors.index.json") || name.ends_with(".bin.index.json");
}

bool is_torch_file_name(const std::string& name) {
  return name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".ckpt") ||
         name.ends_with(".bin");
}

Reader unsupported(std::string what) {
  return [what = std::move(what)](Checkpoint& checkpoint) {
    throw_cannot_run("{} is {}, which is not supported", printable(checkpoint.path), what);
  };
}

/// A folder of weights has the model's other files as side files.
Reader in_model_folder(Reader read) {
  return [read = std::move(read)](Checkpoint& checkpoint) {
    read(checkpoint);
    std::vector<std::string> own;
    for (const DataFile& file : checkpoint.files) own.push_back(file.name);
    std::sort(own.begin(), own.end());
    checkpoint.is_side_file = [own](const std::string& name) {
      return !safetensors::is_weights_file(name) &&
             !std::binary_search(own.begin(), own.end(), name);
    };
  };
}

Reader indexed_reader(const std::string& index) {
  return in_model_folder([index](Checkpoint& checkpoint) {
    safetensors::read_indexed(checkpoint, index,
                              index.ends_with(".bin.index.json") ? torch_save::read_torch_files
                                                                 : safetensors::read_files);
  });
}

Reader folder_reader(const Folder& folder) {
  const auto has = [&](const auto& matches) { return !files_where(folder, matches).empty(); };
  if (has(dcp::is_own_file)) return dcp::read;
  if (has([](const std::string& name) { return !match_numbers("#_#.distcp", name).empty(); })) {
    return unsupported("a PaddlePaddle checkpoint");
  }
  if (folder.has_file("_CHECKPOINT_METADATA") || folder.has_file("_METADATA") ||
      folder.has_file("manifest.ocdbt")) {
    return unsupported("an Orbax checkpoint");
  }
  if (has(rank_files::parse_name)) return rank_files::read;
  if (has(deepspeed::is_optimizer_file)) return deepspeed::read;
  for (const char* index :
       {"model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"}) {
    if (folder.has_file(index)) return indexed_reader(index);
  }
  if (has([](const std::string& name) { return name.ends_with(".safetensors"); })) {
    return in_model_folder([](Checkpoint& checkpoint) {
      safetensors::read_files(checkpoint, safetensors::files_without_index(checkpoint.folder));
    });
  }
  if (folder.has_file("pytorch_model.bin.index.json")) {
    return indexed_reader("pytorch_model.bin.index.json");
  }
  if (folder.has_file("pytorch_model.bin")) {
    return in_model_folder([](Checkpoint& checkpoint) {
      torch_save::read_torch_files(checkpoint, {"pytorch_model.bin"});
    });
  }
  if (has([](const std::string& name) { return name.ends_with(".gguf"); })) {
    return unsupported("a GGUF model");
  }
  return nullptr;
}

/// By the content where it is intact, and else by the name, so that damage is called damage.
Reader file_reader(const std::string& name, const Readable& content) {
  const std::string head = read_head(content, 64);
  const auto read_torch = [name](Checkpoint& checkpoint) {
    torch_save::read_torch_files(checkpoint, {name});
  };
  const auto read_safetensors = [name](Checkpoint& checkpoint) {
    safetensors::read_files(checkpoint, {name});
  };
  if (head.starts_with("GGUF")) return unsupported("a GGUF model");
  if (safetensors::starts_like_header(head)) return read_safetensors;
  if (head.starts_with(kZipMagic) || torch_save::is_pre_zip(head)) return read_torch;
  if (name.ends_with(".safetensors")) return read_safetensors;
  if (is_torch_file_name(name) && (head.size() < 4 || !describe_impostor(content).empty())) {
    return read_torch;
  }
  const size_t first = head.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  if (first != std::string::npos && (head[first] == '{' || head[first] == '/')) {
    return [name](Checkpoint& checkpoint) {
      read_index_file(checkpoint, name, Code::missing_file, [&](const auto& text) {
        read_plan_file(read_all(*text, limits::kJsonBytes), checkpoint);
      });
    };
  }
  return nullptr;
}

/// The subfolder that a run's pointer file names as its newest step, if it has such a file.
std::optional<Folder> follow_pointer(const Folder& folder) {
  for (const char* pointer : {"latest", "latest_checkpointed_iteration.txt"}) {
    const std::shared_ptr<const Readable> content = folder.open(pointer);
    if (!content) continue;
    std::string tag = read_head(*content, 256);
    std::erase_if(tag,
                  [](char letter) { return letter == '\n' || letter == '\r' || letter == ' '; });
    const int64_t step = parse_integer(tag).value_or(-1);
    for (const FileInfo& item : folder.listing()) {
      if (item.is_folder && (item.name == tag || item.name == fmt::format("iter_{:07}", step) ||
                             item.name == "global_step_" + tag)) {
        return folder.subfolder(item.name);
      }
    }
    throw_cannot_run("{} names the step {}, which is not there", printable(folder.path_of(pointer)),
                     quote(shorten(tag, 60)));
  }
  return std::nullopt;
}

void search_folder(const Folder& folder, int levels_left, std::vector<Found>& found) {
  if (Reader read = folder_reader(folder)) {
    found.push_back({folder.path(), folder, std::move(read)});
  } else if (levels_left == 0) {
    return;
  } else if (const std::optional<Folder> step = follow_pointer(folder)) {
    search_folder(*step, levels_left - 1, found);
  } else {
    for (const FileInfo& item : folder.listing()) {
      if (item.is_folder && !item.name.starts_with('.')) {
        search_folder(folder.subfolder(item.name), levels_left - 1, found);
      }
    }
  }
}

}  // namespace

bool is_checkpoint_file_name(const std::string& name) {
  return is_torch_file_name(name) || name.ends_with(".safetensors");
}

bool is_checkpoint_part(const std::string& name) {
  return dcp::is_own_file(name) || rank_files::parse_name(name) || name == "model.safetensors" ||
         name == "model.safetensors.index.json" ||
         !match_numbers("model-#-of-#.safetensors", name).empty() ||
         !match_numbers("shard-#-model-#-of-#.safetensors", name).empty();
}

Found recognize_file(const std::shared_ptr<const Store>& store, const std::string& path,
                     const FileInfo& file) {
  const std::string& name = file.name;
  if (is_weight_index(name)) {
    return {parent_of(path), Folder(store, parent_of(path)), indexed_reader(name)};
  }
  const std::optional<rank_files::FileName> rank_file = rank_files::parse_name(name);
  if (dcp::is_own_file(name) || name.ends_with(".distcp") || deepspeed::is_optimizer_file(name) ||
      (rank_file && rank_file->kind != rank_files::kExtraKind)) {
    Folder folder(store, parent_of(path));
    if (Reader read = folder_reader(folder)) return {folder.path(), folder, std::move(read)};
  }
  Folder folder(store, parent_of(path), file);
  const std::shared_ptr<const Readable> content = folder.open(name);
  Reader read = content ? file_reader(name, *content) : nullptr;
  if (!read)
    throw_cannot_run("{} is no checkpoint in a format that shardkit knows", printable(path));
  return {path, std::move(folder), std::move(read)};
}

std::vector<Found> find_checkpoints(const Folder& folder) {
  constexpr int kLevels = 3;
  std::vector<Found> found;
  search_folder(folder, kLevels, found);
  // Last, since schedulers and random states are saved as such files too.
  for (const std::string& name :
       found.empty() ? files_where(folder, is_torch_file_name) : std::vector<std::string>()) {
    const Reader read = [name](Checkpoint& checkpoint) {
      torch_save::read_torch_files(checkpoint, {name});
    };
    found.push_back({folder.path_of(name), folder, read});
  }
  return found;
}

Found locate(const std::shared_ptr<const Store>& store, const std::string& path) {
  const std::optional<FileInfo> info = store->stat(path);
  if (!info) throw_cannot_run("{}: no such file or folder", path.empty() ? "''" : printable(path));
  if (!info->is_folder) return recognize_file(store, path, *info);
  std::vector<Found> found = find_checkpoints(Folder(store, path));
  if (found.empty()) throw_cannot_run("{} holds no checkpoint", printable(path));
  if (found.size() == 1) return std::move(found[0]);
  std::vector<std::string> paths;
  for (const Found& one : found) paths.push_back(one.path);
  throw_cannot_run("{} holds {} checkpoints; name one of {}", printable(path), found.size(),
                   summarize_keys(paths));
}

}  // namespace shardkit
