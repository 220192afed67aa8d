#include "formats/torch_save/archive.hpp"

#include <algorithm>
#include <charconv>

#include "formats/pickle/access.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/remote.hpp"
#include "lib/base/crc.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

/// Enough of a file's start to tell its format.
constexpr int64_t kFormatHeadBytes = 256;

bool has_deflated_members(const zip::Reader& zip) {
  return std::any_of(zip.members().begin(), zip.members().end(),
                     [](const zip::Member& member) { return member.is_deflated; });
}

[[noreturn]] void throw_deflated_record() {
  throw_cannot_run("a record with deflated members is not supported; load it and save it again");
}

void require_storage_size(const StorageRef& storage, int64_t found_bytes) {
  if (found_bytes != storage.bytes) {
    throw_damage("its storage should have {} bytes, but has {}", storage.bytes, found_bytes);
  }
}

bool has_version(const zip::Reader& zip) {
  return zip.find("version") != nullptr || zip.find(".data/version") != nullptr;
}

bool starts_with_pickle(std::string_view head) {
  const std::vector<zip::LeadingMember> members = zip::leading_members(head);
  return !members.empty() && members[0].name == "data.pkl";
}

/// PyTorch reads the number that the member starts with, and refuses one that it does not know.
void check_version(std::string_view text) {
  constexpr int64_t kNewestVersion = 10;
  const std::string_view digits = without_outer_blanks(text);
  int64_t version = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), version);
  if (version < 1) throw_damage("its version is {}", quote(shorten(text, 20)));
  if (version > kNewestVersion) {
    throw_cannot_run("a zip of torch.save's version {} is not supported; the newest is {}", version,
                     kNewestVersion);
  }
}

void refuse_torchscript(const zip::Reader& zip) {
  if (zip.find("constants.pkl") != nullptr) {
    throw_cannot_run("TorchScript archives are not supported; save the module's state_dict");
  }
}

/// Other programs, and other parts of PyTorch, also write zips and call them .pt or .bin.
void refuse_other_zips(const zip::Reader& zip, std::string_view head) {
  refuse_torchscript(zip);
  if (zip.find("data.pkl") != nullptr) return;
  if (zip.find(".data/extern_modules") != nullptr) {
    throw_cannot_run("torch.package archives are not supported; save the module's state_dict");
  }
  if (zip.find("archive_format") != nullptr) {
    throw_cannot_run("torch.export archives are not supported; save the module's state_dict");
  }
  // A directory that is cut short lists neither, but the first header still tells.
  if (!has_version(zip) && !starts_with_pickle(head)) {
    throw_cannot_run("it is a zip that torch.save did not write, since it has no data.pkl");
  }
}

}  // namespace

void require_little_endian(std::string_view byteorder) {
  if (byteorder == "big") {
    throw_cannot_run(
        "big-endian records are not supported; load and save it again on a little-endian machine");
  }
  if (byteorder != "little") throw_damage("its byte order is {}", quote(shorten(byteorder, 20)));
}

void check_bookkeeping(zip::Reader& zip) {
  constexpr int64_t kSmallBytes = 256;
  zip.require_loadable();
  if (!has_version(zip)) throw_damage("its zip has no version");
  for (const zip::Member& member : zip.members()) {
    if (member.name.starts_with("data") || member.stored_size > kSmallBytes) continue;
    // Every small member is read, since reading checks its CRC.
    const std::string_view data = zip.read(member);
    if (member.name == "byteorder") require_little_endian(data);
    if (member.name == "version" || member.name == ".data/version") check_version(data);
    if (member.name == ".storage_alignment" && !parse_integer(without_outer_blanks(data))) {
      throw_damage("its storage alignment is {}", quote(shorten(data, 20)));
    }
  }
}

void check_container(const std::shared_ptr<const Readable>& file, const Runtime& runtime) {
  if (!read_head(*file, kFormatHeadBytes).starts_with(zip::kMagic)) return;
  zip::Reader zip;
  try {
    zip.open(*file);
  } catch (const zip::UnsupportedMethod&) {
    return;
  }
  // Another program's zip may be encrypted, and its CRCs would then seem wrong.
  if (zip.find("data.pkl") == nullptr) return;
  zip.require_loadable();
  Buffer buffer;
  for (const zip::Member& member : zip.members()) {
    const ByteRange stored = zip.locate(member).bytes;
    if (member.crc == 0) continue;
    const std::shared_ptr<const Readable> data = member.is_deflated
                                                     ? zip::inflated(file, stored, member.size)
                                                     : std::make_shared<Slice>(*file, stored);
    uint32_t crc = 0;
    for (int64_t done = 0; done < data->size(); done += kMiB) {
      runtime.check_cancelled();
      crc = crc_of(data->peek(done, buffer.get(std::min(kMiB, data->size() - done))), crc);
    }
    if (crc != member.crc) {
      throw_damage(Code::checksum, "its {} fails its CRC", printable(member.name));
    }
  }
}

Checksummed locate_storage(zip::Reader& zip, const StorageRef& storage) {
  const zip::Member& member = zip.get(storage.member_name());
  if (member.is_deflated) throw_deflated_record();
  require_storage_size(storage, member.size);
  return zip.locate(member);
}

void refuse_pre_zip(const Readable& bytes) {
  constexpr int64_t kMagicBytes = 32;
  if (bytes.size() >= kMagicBytes && is_pre_zip(read_head(bytes, kMagicBytes))) {
    throw_cannot_run(
        "a record in torch.save's pre-zip format is not supported; load it and save it again with "
        "PyTorch 1.6 or later");
  }
}

Archive::Archive(const Readable& record) : budget_(0, "") {
  zip_.open(record);
  refuse_torchscript(zip_);
  if (has_deflated_members(zip_)) throw_deflated_record();
  decode_pickle();
}

Archive::Archive(const std::shared_ptr<const Readable>& file)
    : content_(file), index_view_(file->index_view()), budget_(0, "") {
  const Readable& index = index_view_ ? *index_view_ : *file;
  const std::string head = read_head(index, kFormatHeadBytes);
  if (is_pre_zip(head)) {
    open_pre_zip();
    return;
  }
  if (!head.empty() && zip::kMagic.starts_with(head)) throw zip::CutShort();
  if (!head.starts_with(zip::kMagic) && is_tar(head)) {
    throw_cannot_run("it is {}, which is not supported; {}", kTarTitle, kTarAdvice);
  }
  zip_.open(index);
  refuse_other_zips(zip_, head);
  decode_pickle();
  if (index_view_) deduced_offsets_ = locate_storages_at_once(zip_, *file);
  if (has_deflated_members(zip_)) unpack_members();
}

void Archive::open_pre_zip() {
  PreZipFile file = read_pre_zip(*content_, document_);
  decoded_ = std::move(file.decoded);
  budget_ = WorkBudget(file.pickle_bytes, "its pickle");
  trailing_bytes_ = file.trailing_bytes;
  located_.emplace();
  for (const auto& [key, bytes] : file.storages) {
    located_->emplace(StorageRef{.key = key}.member_name(), Checksummed{.bytes = bytes});
  }
}

void Archive::decode_pickle() {
  check_bookkeeping(zip_);
  const std::string_view pickled = document_.keep(std::string(zip_.read(zip_.get("data.pkl"))));
  decoded_ = pickle::decode(pickled, document_);
  budget_ = WorkBudget(std::ssize(pickled), "its pickle");
}

void Archive::unpack_members() {
  const auto plain = std::make_shared<Splice>();
  located_.emplace();
  for (const zip::Member& member : zip_.members()) {
    located_->emplace(member.name, Checksummed{{plain->size(), member.size}, member.crc});
    const ByteRange stored = zip_.locate(member).bytes;
    if (member.is_deflated) {
      plain->append(zip::inflated(content_, stored, member.size), {0, member.size});
    } else {
      plain->append(content_, stored);
    }
  }
  content_ = plain;
}

Checksummed Archive::storage(const StorageRef& storage) {
  if (!located_) return locate_storage(zip_, storage);
  const auto found = located_->find(storage.member_name());
  if (found == located_->end()) {
    throw_damage("it has no {}", quote(shorten(storage.member_name(), 80)));
  }
  require_storage_size(storage, found->second.bytes.length);
  return found->second;
}

std::vector<Checksummed> Archive::members_where(
    const std::function<bool(std::string_view name)>& is_chosen) {
  std::vector<Checksummed> chosen;
  if (located_) {
    for (const auto& [name, member] : *located_) {
      if (is_chosen(name)) chosen.push_back(member);
    }
  } else {
    for (const zip::Member& member : zip_.members()) {
      if (is_chosen(member.name)) chosen.push_back(zip_.locate(member));
    }
  }
  return chosen;
}

std::vector<Checksummed> Archive::storages_where(
    const std::function<bool(std::string_view key)>& is_wanted) {
  const std::string folder = StorageRef().member_name();
  return members_where([&](std::string_view name) {
    return name.starts_with(folder) && is_wanted(name.substr(folder.size()));
  });
}

std::vector<Checksummed> Archive::members() {
  pickle::for_each_persistent(
      root(), budget_, [&](pickle::Value id) { static_cast<void>(storage(parse_storage(id))); });
  return members_where([](std::string_view /*name*/) { return true; });
}

}  // namespace shardkit::torch_save
