#include "formats/torch_save/inner_floats.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "formats/pickle/show.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// A module keeps its parts in these dicts, which the names in its state dict leave out.
bool is_table_of_module(Value key) {
  return key.is_text("_modules") || key.is_text("_parameters") || key.is_text("_buffers");
}

/// Keeps its own stack, since objects may be nested to any depth.
class FloatFinder {
 public:
  explicit FloatFinder(Archive& archive) : archive_(archive) {}

  InnerFloats run() {
    pending_.push_back({.value = archive_.root()});
    while (!pending_.empty()) {
      const Place place = pending_.back();
      pending_.pop_back();
      visit(place);
    }
    if (!std::includes(viewed_storages_.begin(), viewed_storages_.end(), float_storages_.begin(),
                       float_storages_.end())) {
      found_.complete = false;
    }
    return std::move(found_);
  }

 private:
  /// A dict's key or a position, and the step before it.
  struct Step {
    Value key;
    std::optional<size_t> previous;
  };
  struct Place {
    Value value;
    std::optional<size_t> last_step;
    /// Positions among the arguments of a call would mean nothing to a reader.
    bool has_telling_positions = true;
  };

  void visit(const Place& place) {
    const Value value = place.value;
    if (!value.has_node() || value.is(Kind::global)) return;
    const bool is_new = seen_.insert(&value.node()).second;
    if (!is_new) return;
    if (value.is(Kind::persistent)) {
      const StorageRef storage = parse_storage(value.items()[0]);
      if (is_floating(storage.dtype)) float_storages_.insert(storage.key);
      return;
    }
    if (const std::optional<PlainTensor> tensor = view_made_by(value)) add(*tensor, place);
    // The items go on the stack backwards, so that they are visited in their own order.
    for (size_t i = value.items().size(); i-- > 0;) {
      if (value.items()[i].has_node()) pending_.push_back(place_of_item(place, i));
    }
  }

  std::optional<PlainTensor> view_made_by(Value value) {
    try {
      return as_storage_view(value);
    } catch (const Fault&) {
      throw;
    } catch (const Error&) {
      // Its dtype is one that we do not know, which is no damage.
      found_.complete = false;
      return std::nullopt;
    }
  }

  Place place_of_item(const Place& parent, size_t position) {
    const std::vector<Value>& items = parent.value.items();
    Place place = parent;
    place.value = items[position];
    if (parent.value.is_object()) {
      place.has_telling_positions = place.value.is(Kind::list);
    } else if (parent.value.is(Kind::dict) && position % 2 == 1) {
      place.has_telling_positions = true;
      if (!is_table_of_module(items[position - 1])) add_step(place, items[position - 1]);
    } else if (parent.value.is_sequence() && parent.has_telling_positions) {
      add_step(place, pickle::integer(static_cast<int64_t>(position)));
    }
    return place;
  }

  void add_step(Place& place, Value key) {
    steps_.push_back({key, place.last_step});
    place.last_step = steps_.size() - 1;
  }

  /// Only the end of a very long name is given.
  [[nodiscard]] std::string name_at(const Place& place) const {
    constexpr size_t kMostSteps = 16;
    constexpr size_t kMostStepBytes = 64;
    std::vector<std::string> parts;
    for (std::optional<size_t> step = place.last_step; step && parts.size() < kMostSteps;
         step = steps_[*step].previous) {
      const Value key = steps_[*step].key;
      parts.push_back(key.is(Kind::text) ? shorten(key.text(), kMostStepBytes)
                                         : pickle::to_repr(key, kMostStepBytes));
    }
    std::reverse(parts.begin(), parts.end());
    return join(parts, ".");
  }

  void add(const PlainTensor& tensor, const Place& place) {
    viewed_storages_.insert(tensor.storage.key);
    if (!is_floating(tensor.dtype)) return;
    std::string name = name_at(place);
    // A tensor becomes an entry, which costs far more memory than its few bytes of pickle.
    constexpr size_t kTensorCost = 256;
    constexpr size_t kDimCost = 16;
    archive_.budget().spend(kTensorCost + kDimCost * tensor.shape.size() + name.size());
    found_.tensors.push_back({.name = std::move(name),
                              .header = {.data = archive_.storage(tensor.storage),
                                         .dtype = tensor.dtype,
                                         .shape = tensor.shape,
                                         .view = tensor.view}});
  }

  Archive& archive_;
  std::vector<Place> pending_;
  std::vector<Step> steps_;
  std::unordered_set<const pickle::Node*> seen_;
  std::set<std::string_view> float_storages_;
  std::set<std::string_view> viewed_storages_;
  InnerFloats found_;
};

}  // namespace

InnerFloats find_floats_within(Archive& archive) { return FloatFinder(archive).run(); }

}  // namespace shardkit::torch_save
