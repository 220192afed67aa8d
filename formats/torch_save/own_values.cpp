#include "formats/torch_save/own_values.hpp"

#include <algorithm>

#include "formats/pickle/access.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/pre_zip.hpp"
#include "lib/base/crc.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::torch_save {
namespace {

using pickle::Kind;
using pickle::Value;

/// NumPy's generators give their state as a dict with this item.
constexpr const char* kBitGenerator = "bit_generator";

/// Knows the states of PyTorch's generators, of Python's and of NumPy's, and those generators.
bool has_shape_of_random_state(Value value) {
  constexpr int64_t kCpuStateBytes = 5056;
  constexpr size_t kTwisterWords = 625;
  if (const std::optional<PlainTensor> tensor = as_plain_tensor(value)) {
    // A GPU's state has 16 bytes, as anything may, so only its name can tell.
    return tensor->dtype == DType::uint8 && tensor->shape == Shape{kCpuStateBytes};
  }
  if (value.is_sequence() && value.items().size() >= 3) {
    const pickle::Values& items = value.items();
    return items[0].is_text("MT19937") ||
           (items.size() == 3 && items[0].is(Kind::integer) && items[0].integer() == 3 &&
            items[1].is_sequence() && items[1].items().size() == kTwisterWords);
  }
  if (value.is(Kind::dict)) return pickle::find_item(value, kBitGenerator) != nullptr;
  return value.is_object() && (value.module() == "random" || value.is_named("Generator") ||
                               value.module().starts_with("numpy.random"));
}

class OwnValueLister {
 public:
  OwnValueLister(WorkBudget& budget, std::function<std::string(Value id)> digest_storage,
                 OwnValues& values)
      : budget_(budget),
        fingerprint_of_(pickle::make_fingerprinter(std::move(digest_storage))),
        values_(values) {}

  void add(const std::string& key, Value value, int depth = 0) {
    constexpr int kDeepest = 16;
    budget_.spend(key.size() + 1);
    const bool is_random = has_shape_of_random_state(value);
    const std::optional<PlainTensor> tensor = as_plain_tensor(value);
    if (!is_random && !tensor && value.has_node() && depth < kDeepest &&
        open_.insert(&value.node()).second) {
      const bool has_parts = add_parts(key, value, depth);
      open_.erase(&value.node());
      if (has_parts) return;
    }
    // Two paths may spell one key.
    OwnValue& added = values_[key];
    added.digest += fingerprint_of_(value);
    if (is_random) added.form = OwnValue::Form::random_state;
    if (value.is(Kind::none)) added.form = OwnValue::Form::none;
    if (value.is(Kind::integer)) added.integer = value.integer();
    if (tensor && is_floating(tensor->dtype) && !tensor->shape.empty()) {
      added.form = OwnValue::Form::floats;
    }
  }

 private:
  /// Returns false if the value is to stay whole, as a long list of numbers does.
  bool add_parts(const std::string& key, Value value, int depth) {
    constexpr size_t kLongestList = 64;
    constexpr size_t kLongestName = 80;
    const auto add_part = [&](const std::string& name, Value part) {
      add(key.empty() ? name : fmt::format("{}.{}", key, name), part, depth + 1);
    };
    if (value.is_sequence()) {
      const pickle::Values& items = value.items();
      if (items.size() > kLongestList || std::ranges::none_of(items, &Value::has_node)) {
        return false;
      }
      for (size_t i = 0; i < items.size(); ++i) add_part(std::to_string(i), items[i]);
      return true;
    }
    const pickle::Values* items = pickle::mapping_items(value);
    if (items == nullptr && value.is(Kind::instance) && value.arguments().empty() &&
        value.part(pickle::ObjectPart::list_items).is(Kind::none)) {
      items = pickle::mapping_items(value.part(pickle::ObjectPart::state));
    }
    if (items == nullptr) return false;
    for (size_t i = 0; i < items->size(); i += 2) {
      const Value name = (*items)[i];
      add_part(name.is(Kind::text) ? std::string(name.text()) : pickle::to_repr(name, kLongestName),
               (*items)[i + 1]);
    }
    return true;
  }

  WorkBudget& budget_;
  std::function<std::string(Value)> fingerprint_of_;
  OwnValues& values_;
  std::set<const pickle::Node*> open_;  ///< The containers around the value that is being added.
};

/// A storage's CRC stands for its bytes, which are read only if the file has none.
std::string digest_of_storage(Archive& archive, Value id) {
  const auto [bytes, recorded] = archive.storage(parse_storage(id));
  uint32_t crc = recorded;
  for (int64_t at = 0; recorded == 0 && at < bytes.length; at += kMiB) {
    crc = crc_of(archive.content()->read({bytes.offset + at, std::min(kMiB, bytes.length - at)}),
                 crc);
  }
  return fmt::format("{} {}", bytes.length, crc);
}

void list_plain_pickle(const Readable& file, OwnValues& values) {
  constexpr int64_t kLargestBytes = 16 * kMiB;
  const std::string bytes = read_all(file, kLargestBytes);
  pickle::Document document;
  WorkBudget budget(file.size(), "the pickle");
  const auto refuse = [](Value /*id*/) -> std::string { throw_damage("it has a persistent id"); };
  OwnValueLister(budget, refuse, values).add("", pickle::decode(bytes, document).root);
}

}  // namespace

void list_own_values(Archive& archive, const std::string& key, Value value, OwnValues& values) {
  const auto digest_storage = [&](Value id) { return digest_of_storage(archive, id); };
  OwnValueLister(archive.budget(), digest_storage, values).add(key, value);
}

void list_own_values(Archive& archive, std::span<const Leaf> leaves,
                     const std::set<std::string>& keys, OwnValues& values) {
  for (const Leaf& leaf : leaves) {
    const std::string key = join_path(leaf.path);
    if (keys.contains(key)) list_own_values(archive, key, leaf.value, values);
  }
  // flatten() has taken apart the dicts that are random states.
  for (const Leaf& leaf : leaves) {
    if (leaf.path.size() < 2 || leaf.path.back() != PathStep(kBitGenerator)) continue;
    const std::string prefix = join_path({leaf.path.begin(), leaf.path.end() - 1}) + ".";
    for (auto at = values.lower_bound(prefix); at != values.end() && at->first.starts_with(prefix);
         ++at) {
      at->second.form = OwnValue::Form::random_state;
    }
  }
}

std::optional<OwnValues> decode_own_values(const std::shared_ptr<const Readable>& file) {
  constexpr int64_t kHeadBytes = 256;
  const std::string head = read_head(*file, kHeadBytes);
  if (head.size() < zip::kMagic.size()) return std::nullopt;
  const bool is_archive = head.starts_with(zip::kMagic) || is_pre_zip(head);
  if (!is_archive && !head.starts_with('\x80')) return std::nullopt;
  OwnValues values;
  const auto list = [&] {
    if (!is_archive) return list_plain_pickle(*file, values);
    Archive archive(file);
    list_own_values(archive, "", archive.root(), values);
  };
  if (refusal_of(list)) return std::nullopt;
  return values;
}

}  // namespace shardkit::torch_save
