/// One side of a comparison, be it a checkpoint or its saved digests.
#pragma once

#include "lib/verdict/saved_digests.hpp"
#include "shardkit/compare.hpp"

namespace shardkit {

class ComparedStep {
 public:
  /// Throws DamagedError if a run of shardkit has written only some of the step.
  explicit ComparedStep(const Compared& side);

  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Inventory& inventory() const { return checkpoint_.inventory(); }
  /// Null unless the side is saved digests.
  [[nodiscard]] const SavedDigests* saved() const { return saved_; }
  /// The path by which messages call this side. It is printable.
  [[nodiscard]] std::string label() const;

  [[nodiscard]] bool is_plan() const { return saved_ == nullptr && inventory().is_plan(); }
  /// Whether the side tells of its other files. A plan does not, nor do digests of release 0.2.
  [[nodiscard]] bool lists_files() const;
  /// Whether globs choose among its keys, now or when its digests were saved.
  [[nodiscard]] bool selects_keys() const;
  /// Whether only named keys are wanted, now or when its digests were saved.
  [[nodiscard]] bool wants_only_named_keys() const;

  /// See the functions of these names in other_files.hpp.
  [[nodiscard]] std::vector<OtherFile> files_outside_parts() const;
  [[nodiscard]] std::vector<OtherFile> files_beyond_entries(const Part& part,
                                                            const PartView& view) const;
  /// Nothing if the part has several files, or if the bytes of its one file are not known.
  [[nodiscard]] std::optional<OtherFile> only_file_of(const Part& part) const;
  [[nodiscard]] std::string digest_of(const OtherFile& file, const Runtime& runtime) const;

  /// The result refers to `view`, which must show the part.
  [[nodiscard]] DigestSide digest_side(const Part& part, const PartView& view) const;

 private:
  [[nodiscard]] std::vector<OtherFile> saved_files_of(const std::string& part,
                                                      bool is_the_part) const;

  const SavedDigests* saved_;
  const Checkpoint& checkpoint_;
};

}  // namespace shardkit
