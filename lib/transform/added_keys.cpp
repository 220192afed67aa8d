#include "lib/transform/added_keys.hpp"

#include <set>

#include "lib/base/text.hpp"
#include "lib/state_dict/builder.hpp"
#include "lib/transform/computed.hpp"

namespace shardkit {
namespace {

StateDictBuilder builder_with_all_of(const StateDict& source) {
  StateDictBuilder builder = StateDictBuilder::sharing_storage_of(source);
  builder.keep_findings_of(source);
  for (const Entry& entry : source.entries()) builder.add_entry(entry);
  return builder;
}

}  // namespace

StateDict joined(const StateDict& source, const StateDict& other) {
  std::set<PathStep> taken;
  for (const Entry& entry : source.entries()) taken.insert(path_or_key(entry).front());
  StateDictBuilder builder = builder_with_all_of(source);
  const AdoptedStorage storage = builder.adopt_storage_of(other);
  builder.keep_findings_of(other);
  for (const Entry& entry : other.entries()) {
    if (taken.contains(path_or_key(entry).front())) {
      throw_cannot_run("{} of {} has no place beside the keys of {}", quote(entry.key),
                       printable(other.path()), printable(source.path()));
    }
    builder.add_entry(storage.renumbered(entry));
  }
  for (const EmptyContainer& empty : other.empty_containers()) builder.add_empty_container(empty);
  return std::move(builder).finish();
}

StateDict with_zeros_like(const StateDict& source, std::span<const Entry* const> patterns) {
  StateDictBuilder builder = builder_with_all_of(source);
  for (const Entry* pattern : patterns) {
    Entry entry = zeros(builder, *pattern).copied_to(pattern->key, pattern->unpack_path());
    entry.role = pattern->role;
    builder.add_entry(std::move(entry));
  }
  return std::move(builder).finish();
}

}  // namespace shardkit
