/// What a torch.save file has besides its entries: the classes and attributes of its dicts and
/// tensors, and a root that is no dict. Only a writer needs them, so it decodes the file again and
/// puts the new items and elements into the file's own objects.
#pragma once

#include <deque>
#include <unordered_map>

#include "formats/torch_save/archive_set.hpp"
#include "formats/torch_save/nesting.hpp"

namespace shardkit::torch_save {

class OriginalForms {
 public:
  /// Reads the source's Origin::nested_files. The values that this object gives live as long as it.
  OriginalForms(const WriteJob& job, ArchiveSet& archives, pickle::Document& document);

  /// A tensor for the whole entry, which is a parameter and has attributes if the source's did.
  [[nodiscard]] pickle::Value tensor(const Entry& entry);

  /// Gives the dicts in `nest` their classes and attributes, and returns the root of the new file.
  /// Call it once, when `nest` has all that the output holds.
  [[nodiscard]] pickle::Value finish(Nest& nest);

 private:
  struct File {
    File(std::string file_name, const std::shared_ptr<const Readable>& content)
        : name(std::move(file_name)), archive(content) {}

    std::string name;
    Archive archive;
    std::vector<Leaf> leaves;
    std::vector<DictOfClass> dicts;
    pickle::Values kept;  ///< The values that go into the output.
  };
  struct Refill;

  void open(const NestedFile& nested);
  /// The path of the entry that a leaf has become; nothing if it is left out.
  [[nodiscard]] std::optional<NestingPath> new_path_of(const Leaf& leaf) const;
  [[nodiscard]] std::optional<NestingPath> new_path_of(const File& file,
                                                       const DictOfClass& dict) const;

  const WriteJob& job_;
  ArchiveSet& archives_;
  pickle::Document& document_;
  std::deque<File> files_;
  /// The tensors that are more than their elements, by their stored keys.
  std::unordered_map<std::string, std::pair<File*, pickle::Value>> tensors_;
  /// The entries by their stored keys. It is empty unless keys were renamed or left out.
  std::unordered_map<std::string_view, const Entry*> entries_;
  bool has_bare_root_ = false;
};

}  // namespace shardkit::torch_save
