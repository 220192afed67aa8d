#include "formats/torch_save/importer.hpp"

#include <set>

#include "formats/common/index_file.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/text/format.hpp"

namespace shardkit::torch_save {

Importer::Importer(Checkpoint& checkpoint, uint32_t file, int rank)
    : checkpoint_(checkpoint),
      file_(file),
      rank_(rank),
      name_(checkpoint.files[file].name),
      content_(checkpoint.files[file].content),
      archive_(*content_) {}

Chunk Importer::tensor_chunk(const PlainTensor& tensor) {
  auto known = storage_records_.find(tensor.storage.key);
  if (known == storage_records_.end()) {
    const Checksummed data = archive_.storage(tensor.storage);
    const Record record{.stored = data.bytes, .file = file_, .crc = data.crc, .bare = true};
    known = storage_records_.emplace(tensor.storage.key, checkpoint_.add_record(record)).first;
  }
  require_view_fits(tensor.view, tensor.shape, tensor.dtype,
                    checkpoint_.records[known->second].stored.length);
  return {.rank = rank_, .record = known->second, .view = checkpoint_.add_view(tensor.view)};
}

Chunk Importer::object_chunk(pickle::Value value) {
  if (!objects_) {
    objects_ = std::make_shared<Splice>();
    objects_file_ = checkpoint_.add_file({.name = name_, .content = objects_, .synthetic = true});
  }
  const int64_t begin = objects_->size();
  zip::Layout zip;
  objects_->append(zip.add_preamble(pickle::encode(value, archive_.budget())));
  std::set<std::string_view> added;
  pickle::for_each_persistent(value, archive_.budget(), [&](pickle::Value id) {
    const StorageRef storage = parse_storage(id);
    if (!added.insert(storage.key).second) return;
    archive_.budget().spend(256);
    const Checksummed data = archive_.storage(storage);
    objects_->append(
        zip.header(zip.add(storage.member_name(), data.bytes.length, data.crc), data.crc));
    objects_->append(content_, data.bytes);
  });
  objects_->append(zip.directory());
  return {.rank = rank_,
          .record = checkpoint_.add_record(
              {.stored = {begin, objects_->size() - begin}, .file = objects_file_})};
}

void Importer::add_whole(EntryAssembler& entries, const NestingPath& path, pickle::Value value) {
  Entry entry = make_entry({.key = join_path(path), .is_tensor = false});
  Chunk chunk;
  if (const std::optional<PlainTensor> tensor = as_plain_tensor(value)) {
    entry = make_entry({.key = entry.key, .dtype = tensor->dtype, .shape = tensor->shape});
    entry.quantization = tensor->quantization;
    entry.requires_grad = tensor->requires_grad;
    entry.unwrapped = tensor->unwrapped;
    chunk = tensor_chunk(*tensor);
  } else {
    if (const std::optional<ForeignTensor> foreign = as_foreign_tensor(value)) {
      entry = make_entry({.key = entry.key, .dtype = foreign->dtype, .shape = foreign->shape});
    }
    chunk = object_chunk(value);
  }
  entry.path = path;
  const Box whole = whole_box(entry.shape);
  entries.add_chunk(entries.declare(std::move(entry), name_), whole, chunk);
}

void Importer::for_each_leaf(const NestingPath& prefix,
                             const std::function<void(const Leaf&)>& add) {
  std::set<std::string> keys;
  for (const Leaf& leaf : flatten(archive_.root(), prefix, archive_.budget(),
                                  rank_ == 0 ? &checkpoint_.empty_containers : nullptr)) {
    const std::string key = join_path(leaf.path);
    if (!keys.insert(key).second) throw_cannot_run("two values flatten to the key {}", quote(key));
    try {
      const size_t known = checkpoint_.entries.size();
      add(leaf);
      if (checkpoint_.entries.size() > known) {
        checkpoint_.entries.back().integer_steps = leaf.integer_steps;
      }
    } catch (const Fault& fault) {
      if (fault.code() == Code::limit) throw;
      checkpoint_.report(make_finding(fault.code_or(Code::bad_record),
                                      {.key = key, .file = name_, .message = fault.what()}));
    }
  }
}

bool import_file(Checkpoint& checkpoint, const std::string& name, int rank,
                 const std::function<void(Importer&)>& read) {
  return read_index_file(
      checkpoint, name, Code::missing_file, [&](const std::shared_ptr<const Readable>& content) {
        refuse_pre_zip(*content);
        std::optional<Importer> importer;
        try {
          importer.emplace(checkpoint, checkpoint.add_file({.name = name, .content = content}),
                           rank);
        } catch (const zip::CutShort& cut) {
          throw Fault(Code::truncated_file, cut.what());
        }
        report_suspect_callables(checkpoint, name, importer->archive().globals());
        read(*importer);
      });
}

void read_torch_files(Checkpoint& checkpoint, const std::vector<std::string>& names) {
  checkpoint.format = "torch";
  checkpoint.likely_writer = "torch.save";
  checkpoint.world_size = 1;
  EntryAssembler entries(checkpoint);
  for (const std::string& name : names) {
    import_file(checkpoint, name, 0, [&](Importer& importer) {
      importer.for_each_leaf(
          {}, [&](const Leaf& leaf) { importer.add_whole(entries, leaf.path, leaf.value); });
    });
  }
}

}  // namespace shardkit::torch_save
