#include "formats/hugging_face/file_secrets.hpp"

#include <utility>

#include "formats/hugging_face/model_files.hpp"
#include "lib/format/secrets.hpp"

namespace shardkit::hugging_face {
namespace {

/// Other contents for a stored file. Its copy gets no wider permissions than the file has.
class EditedFile final : public Readable {
 public:
  /// `head` takes the place of the first `replaced_bytes`.
  EditedFile(const std::shared_ptr<const Readable>& file, int64_t replaced_bytes, std::string head)
      : path_(file->path()) {
    bytes_.append(std::move(head));
    bytes_.append(file, {replaced_bytes, file->size() - replaced_bytes});
  }

  [[nodiscard]] int64_t size() const override { return bytes_.size(); }
  [[nodiscard]] std::string_view path() const override { return path_; }

 private:
  void read_within(int64_t offset, std::span<char> into) const override {
    bytes_.read(offset, into);
  }

  std::string path_;
  Splice bytes_;
};

std::vector<std::string> remove_secrets_from_header(DataFile& file) {
  safetensors::Header header;
  // A damaged file is copied as it is.
  if (refusal_of([&] { header = safetensors::read_header(*file.content, 0); }) ||
      !header.broken.empty() || header.tensors.empty() || header.end > file.content->size()) {
    return {};
  }
  std::vector<std::string> keys = remove_secrets_from(header.metadata);
  if (keys.empty()) return keys;
  const std::vector<EntryInfo> tensors(header.tensors.begin(), header.tensors.end());
  file.content = std::make_shared<EditedFile>(file.content, header.tensors[0].bytes.offset,
                                              safetensors::encode_header(tensors, header.metadata));
  return keys;
}

}  // namespace

std::vector<std::string> remove_secrets_from(safetensors::Metadata& metadata) {
  std::vector<std::string> keys;
  for (auto [name, value] : std::exchange(metadata, {})) {
    const bool is_secret = !value.empty() && names_a_secret(name);
    if (is_secret || !remove_secrets(value).empty()) keys.push_back("__metadata__." + name);
    if (!is_secret) metadata.emplace(name, std::move(value));
  }
  return keys;
}

std::vector<std::string> remove_secrets_from(DataFile& file) {
  if (file.name.ends_with(".safetensors")) return remove_secrets_from_header(file);
  if (!is_settings(file.name)) return {};
  std::string text = text_of(file);
  std::vector<std::string> keys = remove_secrets(text);
  if (!keys.empty()) {
    file.content =
        std::make_shared<EditedFile>(file.content, file.content->size(), std::move(text));
  }
  return keys;
}

}  // namespace shardkit::hugging_face
