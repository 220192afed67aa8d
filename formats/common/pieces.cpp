#include "formats/common/pieces.hpp"

#include "lib/base/text.hpp"
#include "lib/state_dict/findings.hpp"

namespace shardkit {

std::string folder_of_pieces(std::span<const ModelPiece> pieces, int depth) {
  std::set<std::string> folders;
  for (const ModelPiece& piece : pieces) {
    std::string folder = parent_of(piece.file);
    for (int level = 0; level < depth; ++level) folder = parent_of(folder);
    folders.insert(std::move(folder));
  }
  if (folders.size() > 1) {
    throw_cannot_run("they are of several models; name one of the folders {}",
                     printable(join(folders, ", ")));
  }
  return *folders.begin() == "." ? "" : *folders.begin() + "/";
}

void require_pieces(std::span<const ModelPiece> pieces, const std::set<std::string>& wanted,
                    const std::string& job) {
  std::set<std::string> missing = wanted;
  for (const ModelPiece& piece : pieces) missing.erase(piece.file);
  Findings findings;
  for (const std::string& file : missing) {
    findings.add(make_finding(
        Code::missing_file,
        {.file = file, .message = "this piece is missing, and the others are of " + job}));
  }
  findings.require_no_errors();
}

}  // namespace shardkit
