/// Symbolic links that lead out of a step or a model's folder. What they lead to may be the step's
/// own, as in a download cache, or anything else that its user can read.
#pragma once

#include <string>
#include <vector>

#include "lib/io/tree.hpp"

namespace shardkit {

struct OutsideLink {
  std::string name;    ///< Its path beneath the top.
  std::string target;  ///< The absolute path that it leads to, with no links left in it.
};

/// The links on the way from `top` to `name` that lead out of `top`, the outermost first. The last
/// may be `name` itself. Only local paths have any.
[[nodiscard]] std::vector<OutsideLink> outside_links(const Store& store, const std::string& top,
                                                     const std::string& name);

/// Whether a link to a file leads to what its own name promises: to a file of a like name, or to
/// one that a cache keeps under its digest. A link called "README.md" may as well lead to a private
/// key.
[[nodiscard]] bool leads_to_its_like(const OutsideLink& link);

/// The nearest folder above `path` that a profile knows as a store of contents; else empty.
[[nodiscard]] std::string content_store_of(const std::string& path);

/// As list_tree(), but does not walk through the links out of `top` that lead to logs or data sets,
/// which may be huge. Their names are added to `passed_over`, unless that is null.
[[nodiscard]] std::vector<ListedFolder> list_own_tree(
    const Folder& top, std::vector<std::string>* passed_over = nullptr);

}  // namespace shardkit
