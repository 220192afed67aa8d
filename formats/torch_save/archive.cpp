#include "formats/torch_save/archive.hpp"

#include "formats/pickle/access.hpp"
#include "lib/text/format.hpp"

namespace shardkit::torch_save {

void require_little_endian(std::string_view byteorder) {
  if (byteorder == "big") {
    throw_cannot_run(
        "big-endian records are not supported; load and save it again on a little-endian machine");
  }
  if (byteorder != "little") throw_damage("its byte order is {}", quote(shorten(byteorder, 20)));
}

void check_bookkeeping(zip::Reader& zip) {
  constexpr int64_t kSmallBytes = 256;
  if (zip.find("version") == nullptr && zip.find(".data/version") == nullptr) {
    throw_damage("its zip has no version");
  }
  for (const zip::Member& member : zip.members()) {
    if (member.name.starts_with("data") || member.size > kSmallBytes) continue;
    // Every small member is read, since reading checks its CRC.
    const std::string_view data = zip.read(member);
    if (member.name == "byteorder") require_little_endian(data);
  }
}

Checksummed locate_storage(zip::Reader& zip, const StorageRef& storage) {
  const zip::Member& member = zip.get(storage.member_name());
  if (member.size != storage.bytes) {
    throw_damage("its storage should have {} bytes, but has {}", storage.bytes, member.size);
  }
  return zip.locate(member);
}

bool is_pre_zip(std::string_view head) {
  // Such a file starts with a pickle of a magic number: PROTO, and soon a LONG1 of ten bytes.
  constexpr char kProtoOpcode = '\x80';
  constexpr std::string_view kStartOfMagic = "\x8a\x0a\x6c\xfc\x9c\x46";
  return head.starts_with(kProtoOpcode) && head.find(kStartOfMagic) != std::string::npos;
}

void refuse_pre_zip(const Readable& bytes) {
  constexpr int64_t kMagicWithinBytes = 24;
  if (is_pre_zip(read_head(bytes, kMagicWithinBytes))) {
    throw_cannot_run(
        "torch.save's pre-zip format is not supported; load it and save it again with PyTorch 1.6 "
        "or later");
  }
}

Archive::Archive(const Readable& bytes) : budget_(0, "") {
  zip_.open(bytes);
  if (zip_.find("constants.pkl") != nullptr) {
    throw_cannot_run("TorchScript archives are not supported; save the module's state_dict");
  }
  check_bookkeeping(zip_);
  const std::string_view pickled = document_.keep(std::string(zip_.read(zip_.get("data.pkl"))));
  decoded_ = pickle::decode(pickled, document_);
  budget_ = WorkBudget(std::ssize(pickled), "its pickle");
}

Checksummed Archive::storage(const StorageRef& storage) { return locate_storage(zip_, storage); }

std::vector<Checksummed> Archive::members() {
  pickle::for_each_persistent(
      root(), budget_, [&](pickle::Value id) { static_cast<void>(storage(parse_storage(id))); });
  std::vector<Checksummed> located;
  for (const zip::Member& member : zip_.members()) located.push_back(zip_.locate(member));
  return located;
}

}  // namespace shardkit::torch_save
