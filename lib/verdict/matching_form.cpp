#include "lib/verdict/matching_form.hpp"

#include <algorithm>

namespace shardkit {

std::optional<PartView> view_in_form_of(const Checkpoint& checkpoint, const Part& part,
                                        const PartView& other, const Runtime& runtime) {
  const PartView stored = checkpoint.stored(part);
  if (!stored.stored || !other.shown) return std::nullopt;
  const Origin& theirs = other.shown->origin();
  if (stored.stored->origin().format == theirs.format) return std::nullopt;
  TransformRequest request{.is_portable = true};
  const PartView whole = apply_transforms(list_transforms(request), stored, runtime);
  if (whole.shown == whole.stored) return std::nullopt;

  request = checkpoint.request();
  request.is_portable = true;
  PartView view = apply_transforms(list_transforms(request), stored, runtime);
  const std::shared_ptr<const StateDict> plain = checkpoint.view(part).shown;
  // A file that is loaded whole has a key for each setting in either form, so there only tensors
  // tell.
  const auto shows_the_form = [&](const Entry& entry) {
    return plain->find(entry.key) == nullptr && other.shown->find(entry.key) != nullptr &&
           (entry.is_tensor || theirs.loads_in_any_layout);
  };
  if (std::ranges::none_of(view.shown->entries(), shows_the_form)) return std::nullopt;
  return view;
}

}  // namespace shardkit
