#include "lib/write/link_rules.hpp"

#include <algorithm>
#include <array>

namespace shardkit {
namespace {

/// `path` without the names at its end that `name` ends with too. For a link to a file of the same
/// name in another copy of the step, that is the other copy's folder.
std::string folder_that_mirrors(const std::string& path, const std::string& name) {
  return path.ends_with("/" + name) ? path.substr(0, path.size() - name.size()) : "";
}

bool is_beneath(const std::string& name, const OutsideLink& link) {
  return name.starts_with(link.name + "/");
}

}  // namespace

LinkRules::LinkRules(const Inventory& step) : step_(step) {
  for (const Part& part : step.parts) {
    if (part.files.empty()) continue;
    const std::string& name = part.files.back();
    for (const OutsideLink& link : outside_links(step.folder.store(), step.folder.path(), name)) {
      real_folders_.insert(folder_that_mirrors(link.target, link.name));
      if (link.name == name) content_stores_.insert(content_store_of(link.target));
    }
  }
  real_folders_.erase("");
  content_stores_.erase("");
}

std::optional<UnfollowedLink> LinkRules::link_that_bars(const StepFile& file) const {
  if (step_.is_one_file) return std::nullopt;
  for (const OutsideLink& link :
       outside_links(step_.folder.store(), step_.folder.path(), file.name)) {
    if (link.name == file.name ? follows_to_file(file, link) : follows_to_folder(file, link)) {
      continue;
    }
    const bool is_plainly_other = is_hidden(link.name) ||
                                  frameworks().says_of_any(Named::log, link.name) != nullptr ||
                                  frameworks().says(Named::by_product, link.name) != nullptr;
    return UnfollowedLink{link.name, !is_plainly_other};
  }
  return std::nullopt;
}

bool LinkRules::has_known_name(const std::string& path) const {
  constexpr std::array kKinds = {
      Named::step,           Named::optimizer,      Named::whole_state,    Named::training_state,
      Named::numbered_model, Named::piece,          Named::sparse_piece,   Named::per_rank,
      Named::marker,         Named::shows_training, Named::job_settings,   Named::model_folder,
      Named::model_file,     Named::exported,       Named::exported_folder};
  const Name name(name_of(path));
  const Frameworks& all = frameworks();
  return std::ranges::any_of(kKinds, [&](Named kind) { return all.says(kind, name) != nullptr; }) ||
         step_.is_needed(path) || all.is_pointer(name.text()) || all.is_manifest(name.text()) ||
         std::ranges::count(all.companions, name.text(), &Companion::file) > 0 ||
         std::ranges::count(all.companions, name.text(), &Companion::needs) > 0;
}

bool LinkRules::follows_to_file(const StepFile& file, const OutsideLink& link) const {
  return !file.part.empty() ||
         (has_known_name(file.name) && (leads_to_its_like(link) || has_known_name(link.target))) ||
         real_folders_.contains(folder_that_mirrors(link.target, link.name)) ||
         content_stores_.contains(content_store_of(link.target));
}

bool LinkRules::follows_to_folder(const StepFile& file, const OutsideLink& link) const {
  if (has_known_name(link.name)) return true;
  const auto holds_other_weights = [&](const Part& part) {
    return part.role == PartRole::weights && !is_beneath(part.prefix, link);
  };
  // A data set may be in a checkpoint's format too, so loose files alone prove nothing.
  const auto is_checkpoint = [&](const Part& part) {
    return is_beneath(part.prefix, link) &&
           (!part.is_one_file || !part.may_hold_weights() ||
            std::ranges::none_of(step_.parts, holds_other_weights));
  };
  return std::ranges::any_of(step_.parts, [&](const Part& part) {
    return (file.name.starts_with(part.prefix) || has_known_name(file.name)) && is_checkpoint(part);
  });
}

}  // namespace shardkit
