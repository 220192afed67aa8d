#include "formats/megatron/common_state.hpp"

#include "formats/pickle/access.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/read/record_reader.hpp"

namespace shardkit::megatron {
namespace {

using pickle::Value;

SavedObject open_in_memory(const Readable& bytes) {
  constexpr int64_t kLargest = 64 * kMiB;
  auto archive = std::make_unique<torch_save::Archive>(
      std::make_shared<const MemoryBytes>(read_all(bytes, kLargest)));
  for (const Checksummed& member : archive->members()) {
    require_size_within(*archive->content(), kLargest);
    if (member.crc != 0) require_crc(crc_of(archive->content()->read(member.bytes)), member.crc);
  }
  return archive;
}

const Entry* common_entry(const StateDict& state_dict) {
  const Entry* entry = state_dict.find(kCommonKey);
  return entry != nullptr && !entry->is_tensor ? entry : nullptr;
}

}  // namespace

std::vector<SavedObject> read_objects(const StateDict& state_dict,
                                      std::span<const Entry* const> entries, int threads) {
  const Runtime runtime{Resources{.threads = threads}};
  Source source(state_dict, runtime);
  PerWorker<RecordReader> readers(source.budget().workers);
  std::vector<SavedObject> objects(entries.size());
  parallel_for(entries.size(), source.budget().workers, [&](int worker, size_t i) {
    check_entry(state_dict, *entries[i]).require_no_errors();
    RecordReader& reader = readers.get(worker, source);
    objects[i] = open_in_memory(*read_whole_record(reader, {entries[i], 0}));
    reader.drop_scratch();
  });
  return objects;
}

CommonState::CommonState(const StateDict& state_dict) {
  const Folder& folder = state_dict.origin().folder;
  if (const Entry* entry = common_entry(state_dict)) {
    archive_ = std::move(read_objects(state_dict, {&entry, 1}, /*threads=*/1)[0]);
    dict_ = value_of(*archive_);
  } else if (folder.has_file(kCommonFile)) {
    const auto& new_files = state_dict.origin().new_side_files;
    const auto replaced = new_files.find(kCommonFile);
    archive_ = open_in_memory(replaced != new_files.end() ? *replaced->second
                                                          : *folder.open_existing(kCommonFile));
    dict_ = archive_->root();
  } else {
    throw_cannot_run("it has neither {} nor {}", kCommonKey, kCommonFile);
  }
  if (pickle::mapping_items(dict_) == nullptr) throw_cannot_run("its common state is no dict");
}

void CommonState::set(Value dict, std::string_view key, Value value) {
  pickle::Values* items = pickle::mapping_items(dict);
  if (items == nullptr) throw_cannot_run("{} belongs in a dict", quote(key));
  if (Value* old = pickle::find_item(dict, key)) {
    *old = value;
  } else {
    items->insert(items->end(), {document().text(key), value});
  }
}

void CommonState::erase(Value dict, std::string_view key) {
  const Value* value = pickle::find_item(dict, key);
  if (value == nullptr) return;
  pickle::Values& items = *pickle::mapping_items(dict);
  const auto at = items.begin() + (value - items.data());
  items.erase(at - 1, at + 1);
}

Value CommonState::adopt(SavedObject object) {
  // Every archive numbers its storages from 0.
  const std::string prefix = fmt::format("{}_", adopted_.size());
  torch_save::rename_storages(*object, prefix, adopted_storages_);
  adopted_.push_back(std::move(object));
  return value_of(*adopted_.back());
}

std::shared_ptr<const Readable> CommonState::pack() {
  return torch_save::pack_again(*archive_, archive_->content(), adopted_storages_);
}

void replace_common_state(StateDictBuilder& builder, std::shared_ptr<const Readable> packed) {
  const Entry* old = common_entry(builder.so_far());
  if (old == nullptr) {
    builder.origin().new_side_files[kCommonFile] = std::move(packed);
    return;
  }
  Chunk chunk = old->chunks().at(0);
  const int64_t size = packed->size();
  const uint32_t file = builder.add_file({.name = builder.so_far().file_of(chunk).name,
                                          .content = std::move(packed),
                                          .synthetic = true});
  chunk.record = builder.add_record({.stored = {0, size}, .file = file});
  Entry entry = old->emptied();
  entry.add_chunk(Box(), chunk);
  builder.replace_entry(std::move(entry));
}

}  // namespace shardkit::megatron
