#include "formats/torch_save/format.hpp"

#include <algorithm>
#include <array>

#include "formats/torch_save/importer.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "formats/torch_save/records.hpp"
#include "formats/torch_save/writer.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::torch_save {
namespace {

/// Raw data is called .bin too, and any pickle .pkl, but accelerate and transformers give these
/// names only to what torch.save wrote.
bool is_named_by_a_trainer(const std::string& path) {
  constexpr std::array kGlobs{
      "optimizer.bin",       "optimizer_[0-9].bin",    "scheduler.bin",      "scheduler_[0-9].bin",
      "sampler.bin",         "sampler_[0-9].bin",      "dl_state_dict*.bin", "training_args.bin",
      "random_states_*.pkl", "custom_checkpoint_*.pkl"};
  return std::ranges::any_of(kGlobs,
                             [&](const char* glob) { return glob_matches(glob, name_of(path)); });
}

bool may_be_raw_data(const std::string& name) {
  return name.ends_with(".bin") && !is_named_by_a_trainer(name);
}

/// Reports a file that cannot be a zip because it is too short or zeroed. Any other may be in the
/// older format, or no torch.save file at all.
void check_start_of_non_zip(const DataFile& file, std::string_view start, Findings& findings) {
  const bool is_zeroed = start.find_first_not_of('\0') == std::string_view::npos;
  if (zip::kMagic.starts_with(start)) {
    findings.add(make_finding(
        Code::truncated_file,
        {.file = file.name, .message = "it has only " + count_of(std::ssize(start), "byte")}));
  } else if (is_zeroed && !may_be_raw_data(file.name)) {
    findings.add(
        make_finding(Code::bad_record, {.file = file.name, .message = "it starts with zeros"}));
  }
}

void check_zip(const DataFile& file, ValidationLevel level, RecordReader& reader,
               Findings& findings) {
  try {
    const RecordContents contents = make_record_parser()->read_contents(*file.content);
    for (const Checksummed& member : contents.members) {
      if (level >= ValidationLevel::deep && member.crc != 0) {
        require_crc(reader.crc_of_range(*file.content, member.bytes), member.crc);
      }
    }
  } catch (const Fault& fault) {
    findings.add(make_finding(fault.code_or(Code::bad_record),
                              {.file = file.name, .message = fault.what()}));
  } catch (const Error& error) {
    findings.add(make_finding(Code::unreadable, {.file = file.name, .message = error.what()}));
  }
}

bool has_usual_suffix(const std::string& name) {
  return name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".bin");
}

class TorchSaveFormat final : public Format {
 public:
  [[nodiscard]] FormatTraits traits() const override {
    return {.name = kFormatName,
            .title = "torch.save files",
            .description = "torch is one torch.save file with the nesting restored.",
            .writes = WriteTraits{.holds_objects = true}};
  }

  [[nodiscard]] Evidence recognize_file(const std::string& name,
                                        std::string_view head) const override {
    const bool has_magic_length = head.size() >= zip::kMagic.size();
    if (head.starts_with(zip::kMagic) || (has_magic_length && is_pre_zip(head))) {
      return Evidence::content;
    }
    // Other programs use these suffixes too, so the name counts only where the content is plainly
    // broken.
    const bool is_broken = !has_magic_length || !describe_impostor(head).empty();
    const bool is_named_so = role_of(name) == FileRole::whole || is_named_by_a_trainer(name);
    if (!is_broken || !is_named_so) return Evidence::none;
    // Raw data may well start with zeros, or be only a few bytes.
    const bool fits_raw_data =
        head.starts_with('\0') || (!has_magic_length && !zip::kMagic.starts_with(head));
    return may_be_raw_data(name) && fits_raw_data ? Evidence::guess : Evidence::name;
  }

  [[nodiscard]] FileRole role_of(const std::string& name) const override {
    return has_usual_suffix(name) || name.ends_with(".ckpt") ? FileRole::whole : FileRole::unknown;
  }

  void read(StateDictBuilder& builder, const ReadRequest& request) const override {
    const IndexFile file{.name = request.file};
    read_files(builder, {&file, 1});
  }

  void check_side_file(const DataFile& file, ValidationLevel level, RecordReader& reader,
                       Findings& findings) const override {
    if (!has_usual_suffix(file.name)) return;
    const std::string start = read_head(*file.content, std::ssize(zip::kMagic));
    if (start == zip::kMagic) {
      check_zip(file, level, reader, findings);
    } else {
      check_start_of_non_zip(file, start, findings);
    }
  }

  [[nodiscard]] bool starts_like_output(std::string_view head) const override {
    return head.starts_with(zip::kMagic) && head.find("data.pkl") != std::string_view::npos;
  }

  [[nodiscard]] CopyPlan plan_write(const WriteJob& job) const override {
    return plan_torch_file(job);
  }
};

}  // namespace

std::unique_ptr<Format> make_format() { return std::make_unique<TorchSaveFormat>(); }

}  // namespace shardkit::torch_save
