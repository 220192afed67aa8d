#include "formats/torch_save/importer.hpp"

#include <algorithm>
#include <set>

#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/dict_attributes.hpp"
#include "formats/torch_save/records.hpp"
#include "formats/torch_save/remote.hpp"
#include "formats/torch_save/sharded.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/in_order.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/sha256.hpp"
#include "lib/base/text.hpp"
#include "lib/format/wrappers.hpp"
#include "lib/geometry/coverage.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Value;

/// So many bytes of storages that are no entries are read on opening a file. A step count or a
/// device mesh is not worth reading the whole file again for.
constexpr int64_t kSmallBytes = kMiB;

/// Whether `matches` accepts `root` or any container, class or object that it reaches.
bool reaches_any(Value root, WorkBudget& budget, const std::function<bool(Value)>& matches) {
  AddressIndex seen;
  std::vector<Value> pending{root};
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value.has_node() || !seen.add(&value.node())) continue;
    if (matches(value)) return true;
    budget.spend(value.items().size() + 1);
    pending.insert(pending.end(), value.items().begin(), value.items().end());
  }
  return false;
}

bool makes_meta_tensor(Value value) { return value.is_named("_rebuild_meta_tensor_no_storage"); }

bool is_sharded_class(Value global) {
  return global.is_named("DTensor") || global.is_named("ShardedTensor");
}

/// Whether a tensor's attributes are only flags and names, such as `_is_buffer`. The code that
/// makes the tensor sets those anew, whereas a number or a tensor may have been learned.
bool are_only_labels(Value attributes) {
  using pickle::Kind;
  return attributes.is(Kind::dict) && std::ranges::all_of(attributes.items(), [](Value item) {
           return item.is(Kind::text) || item.is(Kind::boolean) || item.is(Kind::none);
         });
}

/// A box of a sharded tensor that this rank does not hold; nothing if there is none.
std::optional<Box> find_gap(const ForeignTensor& tensor, WorkBudget& budget) {
  constexpr size_t kBoxCost = 64;
  const std::optional<std::vector<Box>> held = held_boxes(tensor);
  if (!held) return std::nullopt;
  if (!checked_volume(tensor.shape)) throw_damage("its shape is {}", format_shape(tensor.shape));
  budget.spend(kBoxCost * held->size());
  BoxList boxes(tensor.shape.size());
  for (const Box& box : *held) {
    if (has_ndim(box, tensor.shape.size())) boxes.push_back(box);
  }
  const Coverage coverage = find_coverage(tensor.shape, boxes);
  return coverage.gaps.empty() ? std::nullopt : std::optional(coverage.gaps[0]);
}

/// Adds one `no-data` warning, whose scope is the leaves that are or hold meta tensors.
void report_meta_tensors(StateDictBuilder& builder, Importer& importer,
                         std::span<const Leaf> leaves) {
  Archive& archive = importer.archive();
  if (std::none_of(archive.globals().begin(), archive.globals().end(), makes_meta_tensor)) return;
  std::vector<std::string> keys;
  for (const Leaf& leaf : leaves) {
    if (reaches_any(leaf.value, archive.budget(), makes_meta_tensor)) {
      keys.push_back(join_path(leaf.path));
    }
  }
  if (keys.empty()) return;
  Finding finding = make_finding(
      Code::no_data,
      {.file = importer.file().name,
       .message = "tensors that were on the meta device have no values: " + summarize_keys(keys)});
  builder.report(std::move(finding), {.keys = std::move(keys)});
}

/// For a file that is read without the other ranks' files: adds a `gap` for each leaf that is or
/// holds a DTensor or ShardedTensor of which this file lacks some shards.
void report_partial_tensors(StateDictBuilder& builder, Importer& importer,
                            std::span<const Leaf> leaves) {
  Archive& archive = importer.archive();
  if (std::none_of(archive.globals().begin(), archive.globals().end(), is_sharded_class)) return;
  importer.for_each_leaf(leaves, [&](const Leaf& leaf) {
    reaches_any(leaf.value, archive.budget(), [&](Value value) {
      const std::optional<ForeignTensor> tensor = as_foreign_tensor(value);
      const std::optional<Box> gap = tensor ? find_gap(*tensor, archive.budget()) : std::nullopt;
      if (!gap) return false;
      builder.report(make_finding(
          Code::gap,
          {.key = join_path(leaf.path),
           .file = importer.file().name,
           .message = fmt::format("the file has only one rank's shards, and lacks {} of the shape "
                                  "{}; the other ranks' files are needed",
                                  format_box(*gap), format_shape(tensor->shape)),
           .region = gap}));
      return true;
    });
  });
}

}  // namespace

Importer::Importer(StateDictBuilder& builder, const DataFile& file, int rank)
    : Importer(builder, file, rank, std::make_shared<Archive>(file.content)) {}

Importer::Importer(StateDictBuilder& builder, const DataFile& file, int rank,
                   std::shared_ptr<Archive> archive)
    : builder_(builder),
      file_(file),
      storages_file_(builder.add_file(file)),
      rank_(rank),
      archive_(std::move(archive)) {
  if (archive_->content() != file_.content) {
    storages_file_ =
        builder_.add_file({.name = file_.name, .content = archive_->content(), .synthetic = true});
  }
  if (!archive_->deduced_offsets().empty()) {
    builder_.origin().late_checks.push_back(
        {file_.name, [content = file_.content, offsets = archive_->deduced_offsets()] {
           check_data_offsets(*content, offsets);
         }});
  }
  if (archive_->trailing_bytes() > 0) {
    builder_.report(make_finding(
        Code::unread, {.file = file_.name,
                       .message = fmt::format(
                           "its last {} follow what was saved, and torch.load ignores them too",
                           count_of(archive_->trailing_bytes(), "byte"))}));
  }
}

uint32_t Importer::number_of(const View& view) {
  const auto is_it = [&](size_t other) {
    return builder_.so_far().own_view({.view = views_[other]}) == view;
  };
  const size_t position = by_view_.find_or_add(
      hash_dims(view.strides) ^ hash_dims({&view.offset, 1}), views_.size(), is_it);
  if (position == views_.size()) views_.push_back(builder_.add_view(view));
  return views_[position];
}

Chunk Importer::tensor_chunk(const PlainTensor& tensor) {
  uint32_t& record = used_storages_.try_emplace(tensor.storage.key, kNone).first->second;
  if (record == kNone) {
    const Checksummed data = archive_->storage(tensor.storage);
    record = builder_.add_record(
        {.stored = data.bytes, .file = storages_file_, .crc = data.crc, .bare = true});
  }
  require_view_fits(tensor.view, tensor.shape, tensor.dtype,
                    builder_.so_far().record(record).stored.length);
  return {.rank = rank_, .record = record, .view = number_of(tensor.view)};
}

Chunk Importer::object_chunk(pickle::Value value) {
  if (!objects_) {
    objects_ = std::make_shared<Splice>();
    objects_file_ = builder_.add_file({.name = file_.name, .content = objects_, .synthetic = true});
  }
  const int64_t begin = objects_->size();
  zip::Layout zip;
  objects_->append(zip.add_preamble(pickle::encode(value, archive_->budget())));
  std::set<std::string_view> added;
  pickle::for_each_persistent(value, archive_->budget(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    if (!added.insert(storage.key).second) return;
    used_storages_.try_emplace(storage.key, kNone);
    constexpr size_t kMemberCost = 256;
    archive_->budget().spend(kMemberCost);
    const Checksummed data = archive_->storage(storage);
    objects_->append(
        zip.header(zip.add(storage.member_name(), data.bytes.length, data.crc), data.crc));
    objects_->append(archive_->content(), data.bytes);
  });
  objects_->append(zip.directory());
  return {.rank = rank_,
          .record = builder_.add_record(
              {.stored = {begin, objects_->size() - begin}, .file = objects_file_})};
}

void Importer::add_whole(const NestingPath& path, pickle::Value value) {
  EntryInfo info{.key = join_path(path)};
  TensorTraits traits;
  Chunk chunk;
  if (const std::optional<PlainTensor> tensor = as_plain_tensor(value)) {
    info.dtype = tensor->dtype;
    info.shape = tensor->shape;
    traits = {.quantization = tensor->quantization,
              .unwrapped = tensor->unwrapped,
              .requires_grad = tensor->requires_grad,
              .wrapper_type = tensor->wrapper_type};
    // An unknown wrapper gets a record of its own, so that a writer can copy it whole.
    const bool is_unknown = tensor->unwrapped && !is_plain_wrapper(tensor->wrapper_type);
    chunk = is_unknown ? object_chunk(value) : tensor_chunk(*tensor);
    if (const std::optional<Value> attributes = attributes_of(value)) {
      add_keyless(info.key,
                  are_only_labels(*attributes) ? KeylessKind::setting : KeylessKind::attributes,
                  *attributes);
    }
    if (is_more_than_elements(value)) note_nested_file();
  } else if (const std::optional<ForeignTensor> foreign = as_foreign_tensor(value)) {
    info.dtype = foreign->dtype;
    info.shape = foreign->shape;
    chunk = object_chunk(value);
  } else {
    info.is_tensor = false;
    chunk = object_chunk(value);
  }
  const size_t position = builder_.declare(Entry(info, path, traits), file_.name);
  builder_.add_chunk(position, whole_box(info.shape), chunk);
}

/// A storage's CRC stands for its bytes, so that opening a file reads no tensors. A large storage
/// that is no entry is compared with the rest of its file.
std::string Importer::describe_storage(const StorageRef& storage) {
  Checksummed data = archive_->storage(storage);
  if (data.crc == 0 && data.bytes.length <= kSmallBytes) {
    data.crc = crc_of(read_for_index(*archive_->content(), data.bytes));
  }
  return fmt::format("{} {} {}", dtype_name(storage.dtype), data.bytes.length, data.crc);
}

void Importer::add_keyless(std::string key, KeylessKind kind, Value value) {
  constexpr size_t kValueCost = 16;
  require_key_length(key.size());
  archive_->budget().spend(kValueCost + key.size());
  if (!fingerprint_of_) {
    fingerprint_of_ = pickle::make_fingerprinter(
        [this](Value id) { return describe_storage(parse_storage(id)); });
  }
  Sha256 hash;
  hash.add(fingerprint_of_(value));
  builder_.add_keyless({std::move(key), kind, rank_, file_.name, hash.finish()});
}

void Importer::mark_as_layout(std::string key) {
  builder_.add_keyless({std::move(key), KeylessKind::without_layout, rank_, file_.name});
}

void Importer::note_nested_file() {
  if (nested_file_) builder_.origin().nested_files.push_back(std::move(*nested_file_));
  nested_file_.reset();
}

std::vector<Leaf> Importer::leaves(const NestingPath& prefix) {
  std::vector<EmptyContainer> empty_containers;
  std::vector<DictOfClass> dicts;
  std::vector<Leaf> found = flatten(archive_->root(), prefix, archive_->budget(),
                                    rank_ == 0 ? &empty_containers : nullptr, &dicts);
  if (rank_ == 0) nested_file_ = NestedFile{file_.name, prefix};
  if (!dicts.empty() || (prefix.empty() && is_bare_root(archive_->root(), found))) {
    note_nested_file();
  }
  for (auto& [name, attributes] : find_keyless_attributes(*archive_, dicts, found)) {
    add_keyless(std::move(name), KeylessKind::attributes, attributes);
  }
  for (EmptyContainer& container : empty_containers) {
    builder_.add_empty_container(std::move(container));
  }
  report_meta_tensors(builder_, *this, found);
  return found;
}

void Importer::for_each_leaf(std::span<const Leaf> leaves,
                             const std::function<void(const Leaf&)>& add) {
  KeyList keys;
  PositionIndex by_key(leaves.size());
  for (const Leaf& leaf : leaves) {
    const std::string key = join_path(leaf.path);
    const auto is_it = [&](size_t other) { return keys[other] == key; };
    if (by_key.find_or_add(hash_text(key), keys.size(), is_it) < keys.size()) {
      throw_cannot_run("two values flatten to the key {}", quote(key));
    }
    keys.push_back(key);
    try {
      add(leaf);
    } catch (const Fault& fault) {
      // A spent budget would fail every leaf after this one too, so it ends the file.
      if (fault.code() == Code::limit) throw;
      has_broken_leaf_ = true;
      builder_.report(make_finding(fault.code_or(Code::bad_record),
                                   {.key = key, .file = file_.name, .message = fault.what()}));
    }
  }
}

std::vector<Checksummed> Importer::unused_storages() {
  return archive_->storages_where(
      [&](std::string_view key) { return !used_storages_.contains(key); });
}

void Importer::warn_of_keyless_tensors() {
  // The storage of a broken tensor may be left too, and that tensor has its own finding.
  if (has_broken_leaf_ || unused_storages().empty()) return;
  builder_.report(make_finding(
      Code::unread,
      {.file = file_.name,
       .message = "it has tensors under no key, such as attributes of another tensor or of a dict; "
                  "their values are not checked"}));
}

void Importer::check_unused_storages() {
  std::vector<Checksummed> unused = unused_storages();
  std::ranges::sort(unused, {}, [](const Checksummed& storage) { return storage.bytes.length; });
  int64_t bytes_read = 0;
  for (const Checksummed& storage : unused) {
    bytes_read += storage.bytes.length;
    if (bytes_read > kSmallBytes) {
      builder_.origin().partly_read_files.insert(file_.name);
      return;
    }
    if (storage.crc != 0 &&
        crc_of(read_for_index(*archive_->content(), storage.bytes)) != storage.crc) {
      throw_damage(Code::checksum, "bytes {} to {} fail their CRC", storage.bytes.offset,
                   storage.bytes.offset + storage.bytes.length);
    }
  }
}

std::vector<bool> import_files(StateDictBuilder& builder, std::span<const RankFile> files,
                               int threads, const std::function<void(size_t, Importer&)>& read) {
  builder.origin().make_parser = make_record_parser;
  if (files.empty()) return {};
  const Folder folder = builder.origin().folder;
  const auto open = [&](size_t i) {
    const std::string& name = files[i].file.name;
    if (!is_safe_path(name)) throw_damage("its path is unsafe");
    const DataFile file{.name = name, .content = folder.open_existing(name)};
    try {
      return std::pair(file, std::make_shared<Archive>(file.content));
    } catch (const zip::CutShort& cut) {
      throw Fault(Code::truncated_file, cut.what());
    }
  };
  std::vector<bool> were_read;
  const auto add = [&](size_t i, auto& opened) {
    const IndexFile& file = files[i].file;
    // A file that is absent or has an unsafe path is reported before its opening is looked at.
    were_read.push_back(read_index_file(builder, file, [&](const auto& content) {
      // A file that cannot be opened is still one of the state dict's.
      if (opened.has_failed()) builder.add_file({.name = file.name, .content = content});
      Importer importer(builder, opened.get().first, files[i].rank, opened.get().second);
      warn_of_suspects_and_requirements(builder, file, importer.archive().globals());
      read(i, importer);
      importer.check_unused_storages();
    }));
  };
  prepare_and_use_in_order(
      files.size(), prepare_to_open(folder, files[0].file.name, files.size(), threads), open, add);
  return were_read;
}

bool import_file(StateDictBuilder& builder, const IndexFile& file, int rank,
                 const std::function<void(Importer&)>& read) {
  const RankFile one{file, rank};
  return import_files(builder, {&one, 1}, /*threads=*/1,
                      [&](size_t, Importer& importer) { read(importer); })[0];
}

std::vector<const IndexFile*> read_files(StateDictBuilder& builder,
                                         std::span<const IndexFile> files) {
  Origin& origin = builder.origin();
  origin.format = kFormatName;
  origin.likely_writer = "torch.save";
  origin.world_size = 1;
  std::vector<const IndexFile*> readable;
  for (const IndexFile& file : files) {
    const bool was_read = import_file(builder, file, /*rank=*/0, [&](Importer& importer) {
      const std::vector<Leaf> leaves = importer.leaves({});
      importer.for_each_leaf(leaves,
                             [&](const Leaf& leaf) { importer.add_whole(leaf.path, leaf.value); });
      report_partial_tensors(builder, importer, leaves);
      importer.warn_of_keyless_tensors();
    });
    if (was_read) readable.push_back(&file);
  }
  return readable;
}

bool holds_sharded_tensor(Archive& archive, Value value) {
  return std::ranges::any_of(archive.globals(), is_sharded_class) &&
         reaches_any(value, archive.budget(), is_sharded_class);
}

}  // namespace shardkit::torch_save
