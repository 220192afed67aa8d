/// Where a target's output is built, and whether it could be published from there.
#pragma once

#include <string>
#include <string_view>

#include "lib/base/posix.hpp"

namespace shardkit {

/// The name of the staging folder where it lies inside its target.
inline constexpr std::string_view kInnerStaging = ".shardkit-staging";

struct Site {
  std::string target;
  /// The hidden folder that all runs to the target share.
  std::string staging;
  /// Where an earlier output waits while it is replaced without an atomic exchange.
  std::string backup;
  /// The target is a folder that must stay, so the output is built in it and moved up.
  bool fills_in_place = false;
};

/// `target` has passed resolve_target().
[[nodiscard]] Site make_site(const std::string& target, bool in_place);

/// The same, in place if the target is a folder that no other can take the place of.
[[nodiscard]] Site choose_site(const Posix& posix, const std::string& target);

/// Whether `folder` holds nothing, its staging folder aside.
[[nodiscard]] bool is_vacant(const std::string& folder);

/// Throws Error if it is plain, without writing, that nothing could be published at the site.
void require_usable(const Posix& posix, const Site& site, bool replaces);

}  // namespace shardkit
