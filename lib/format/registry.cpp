#include "lib/format/registry.hpp"

#include <algorithm>
#include <stdexcept>

#include "lib/base/text.hpp"

namespace shardkit {
namespace {

Registry& mutable_registry() {
  static Registry all = built_in_registry();
  return all;
}

}  // namespace

const Format* Registry::find(std::string_view name) const {
  for (const auto& format : formats) {
    if (format->traits().name == name) return format.get();
  }
  return nullptr;
}

const Format& Registry::default_target() const {
  for (const auto& format : formats) {
    const std::optional<WriteTraits> writes = format->traits().writes;
    if (writes && writes->sharding == Sharding::any_layout) return *format;
  }
  throw std::logic_error("no format takes any layout");
}

const Format* Registry::best_by(const std::function<Evidence(const Format&)>& evidence) const {
  const Format* best = nullptr;
  Evidence strongest = Evidence::none;
  for (const auto& format : formats) {
    const Evidence found = evidence(*format);
    if (found <= strongest) continue;
    strongest = found;
    best = format.get();
  }
  return best;
}

const Format* Registry::first_with_role(const std::string& name, FileRole role) const {
  for (const auto& format : formats) {
    if (format->role_of(name) == role) return format.get();
  }
  return nullptr;
}

bool Registry::owns_file(const std::string& name) const {
  return std::any_of(formats.begin(), formats.end(),
                     [&](const auto& format) { return format->owns_file(name); });
}

const Registry& registry() { return mutable_registry(); }

void register_format(std::unique_ptr<const Format> format) {
  if (registry().find(format->traits().name) != nullptr) {
    throw_cannot_run("there is a format called {} already", quote(format->traits().name));
  }
  mutable_registry().formats.push_back(std::move(format));
}

std::vector<FormatInfo> list_formats() {
  std::vector<FormatInfo> listed;
  for (const auto& format : registry().formats) {
    const FormatTraits traits = format->traits();
    if (!traits.is_supported) continue;
    listed.push_back({.name = std::string(traits.name),
                      .title = std::string(traits.title),
                      .is_target = traits.writes && traits.writes->sharding != Sharding::as_saved,
                      .description = std::string(traits.description)});
  }
  for (FormatInfo& framework : registry().models->targets()) listed.push_back(std::move(framework));
  return listed;
}

}  // namespace shardkit
