#include "lib/verdict/compared_step.hpp"

#include "lib/base/text.hpp"
#include "lib/verdict/other_files.hpp"

namespace shardkit {

ComparedStep::ComparedStep(const Compared& side)
    : saved_(side.digests),
      checkpoint_(saved_ != nullptr ? *saved_->checkpoint : *side.checkpoint) {
  inventory().require_all_read();
  if (const std::optional<Finding>& mark = inventory().cut_short) throw DamagedError({*mark});
}

std::string ComparedStep::label() const {
  return printable(saved_ != nullptr ? saved_->path : inventory().path);
}

bool ComparedStep::lists_files() const {
  return saved_ != nullptr ? saved_->other_files.has_value() : !is_plan();
}

bool ComparedStep::selects_keys() const {
  return wants_only_named_keys() || !checkpoint_.options().exclude.empty() ||
         (saved_ != nullptr && !saved_->exclude.empty());
}

bool ComparedStep::wants_only_named_keys() const {
  return names_wanted_keys(checkpoint_.options()) ||
         (saved_ != nullptr && !saved_->include.empty());
}

std::vector<OtherFile> ComparedStep::files_outside_parts() const {
  if (!lists_files()) return {};
  return saved_ != nullptr ? saved_files_of("", /*is_the_part=*/false)
                           : shardkit::files_outside_parts(inventory());
}

std::vector<OtherFile> ComparedStep::files_beyond_entries(const Part& part,
                                                          const PartView& view) const {
  if (!lists_files()) return {};
  if (saved_ == nullptr) return shardkit::files_beyond_entries(checkpoint_, part, view);
  if (view.shown && wants_only_named_keys()) return {};
  return saved_files_of(part.name, /*is_the_part=*/false);
}

std::optional<OtherFile> ComparedStep::only_file_of(const Part& part) const {
  if (!lists_files()) return std::nullopt;
  if (saved_ == nullptr) {
    return part.is_one_file ? std::optional(shardkit::only_file_of(part)) : std::nullopt;
  }
  std::vector<OtherFile> files = saved_files_of(part.name, /*is_the_part=*/true);
  return files.empty() ? std::nullopt : std::optional(std::move(files[0]));
}

std::string ComparedStep::digest_of(const OtherFile& file, const Runtime& runtime) const {
  return saved_ != nullptr ? file.sha256 : digest_of_file(inventory(), file, runtime);
}

DigestSide ComparedStep::digest_side(const Part& part, const PartView& view) const {
  if (saved_ == nullptr) return {*view.shown};
  const SavedDigests::Values& values = saved_->values_by_part.at(part.name);
  return {*view.shown, [&values, &view](const Entry& entry) -> const SavedValue& {
            const std::string* original = view.edits.original_of(entry);
            return values.at(original != nullptr ? *original : entry.stored_key());
          }};
}

std::vector<OtherFile> ComparedStep::saved_files_of(const std::string& part,
                                                    bool is_the_part) const {
  std::vector<OtherFile> files;
  for (const OtherFile& file : saved_->other_files.value()) {
    if (file.part == part && (file.role == OtherFileRole::part) == is_the_part) {
      files.push_back(file);
    }
  }
  return files;
}

}  // namespace shardkit
