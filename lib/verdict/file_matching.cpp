#include "lib/verdict/file_matching.hpp"

#include <algorithm>
#include <map>

#include "lib/base/keys.hpp"

namespace shardkit {
namespace {

class FileMatcher {
 public:
  FileMatcher(std::span<const OtherFile> of_a, std::span<const OtherFile> of_b) {
    for (const OtherFile& file : of_a) left_of_a_[file.name] = &file;
    for (const OtherFile& file : of_b) left_of_b_[file.name] = &file;
  }

  std::vector<FilePair> match(std::span<const PartPair> parts) && {
    for (const PartPair& pair : parts) {
      if (!pair.a->is_one_file && !pair.b->is_one_file) match_ranks(pair);
    }
    for (const PartPair& pair : parts) match_names(pair.a->name, pair.b->name);
    match_beneath("", "");
    for (const PartPair& pair : parts) {
      if (pair.a->prefix != pair.b->prefix) match_beneath(pair.a->prefix, pair.b->prefix);
    }
    for (const auto& [name, file] : left_of_a_) pairs_.push_back({.a = file});
    for (const auto& [name, file] : left_of_b_) pairs_.push_back({.b = file});
    std::ranges::stable_sort(pairs_, natural_less, [](const FilePair& pair) -> std::string_view {
      return pair.either().name;
    });
    return std::move(pairs_);
  }

 private:
  using FilesByName = std::map<std::string, const OtherFile*>;
  using RankFiles = std::map<std::string, std::vector<const OtherFile*>>;

  /// The ranks' own files of a part, by their names without numbers and in the order of the ranks.
  static RankFiles rank_files_of(const FilesByName& files, const Part& part) {
    RankFiles by_series;
    for (const auto& [name, file] : files) {
      if (file->role != OtherFileRole::per_rank || file->part != part.name) continue;
      by_series[Name(name_of(name)).unnumbered()].push_back(file);
    }
    for (auto& [series, members] : by_series) {
      std::ranges::sort(members, natural_less, &OtherFile::name);
    }
    return by_series;
  }

  void match_ranks(const PartPair& parts) {
    const RankFiles in_b = rank_files_of(left_of_b_, *parts.b);
    for (const auto& [series, of_a] : rank_files_of(left_of_a_, *parts.a)) {
      if (!in_b.contains(series)) continue;
      const std::vector<const OtherFile*>& of_b = in_b.at(series);
      for (size_t rank = 0; rank < std::max(of_a.size(), of_b.size()); ++rank) {
        FilePair pair{rank < of_a.size() ? of_a[rank] : nullptr,
                      rank < of_b.size() ? of_b[rank] : nullptr};
        pair.is_of_further_rank =
            (pair.a == nullptr || pair.b == nullptr) && parts.a->world_size != parts.b->world_size;
        add(pair);
      }
    }
  }

  void match_beneath(const std::string& prefix_in_a, const std::string& prefix_in_b) {
    for (const auto& [name, file] : FilesByName(left_of_a_)) {
      if (name.starts_with(prefix_in_a)) {
        match_names(name, prefix_in_b + name.substr(prefix_in_a.size()));
      }
    }
  }

  void match_names(const std::string& in_a, const std::string& in_b) {
    if (left_of_a_.contains(in_a) && left_of_b_.contains(in_b)) {
      add({left_of_a_.at(in_a), left_of_b_.at(in_b)});
    }
  }

  void add(const FilePair& pair) {
    pairs_.push_back(pair);
    if (pair.a != nullptr) left_of_a_.erase(pair.a->name);
    if (pair.b != nullptr) left_of_b_.erase(pair.b->name);
  }

  FilesByName left_of_a_;
  FilesByName left_of_b_;
  std::vector<FilePair> pairs_;
};

}  // namespace

std::vector<FilePair> match_files(std::span<const OtherFile> of_a, std::span<const OtherFile> of_b,
                                  std::span<const PartPair> parts) {
  return FileMatcher(of_a, of_b).match(parts);
}

}  // namespace shardkit
