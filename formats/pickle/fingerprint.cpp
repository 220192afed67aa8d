#include "formats/pickle/fingerprint.hpp"

#include <algorithm>
#include <unordered_map>

#include "formats/pickle/access.hpp"
#include "lib/base/bytes.hpp"
#include "lib/base/sha256.hpp"

namespace shardkit::pickle {
namespace {

class Fingerprinter {
 public:
  explicit Fingerprinter(const std::function<std::string(Value)>& of_persistent)
      : of_persistent_(of_persistent) {}

  std::string of(Value value, int depth) {
    require_nesting(depth);
    std::string tag(1, static_cast<char>(value.kind()));
    if (value.is(Kind::none)) return tag;
    if (!value.has_node() && !value.has_bytes()) {
      append(tag, value.is(Kind::real) ? std::bit_cast<int64_t>(value.real()) : value.integer());
      return tag;
    }
    if (value.has_bytes() && value.bytes().size() < kShortBytes) return tag.append(value.bytes());
    const void* identity =
        value.has_node() ? static_cast<const void*>(&value.node()) : value.bytes().data();
    // A node that is met again inside itself stands for "a cycle".
    const auto [known, is_new] = known_.emplace(identity, "cycle");
    if (!is_new) return known->second;
    std::string result = tag + digest(value, depth);
    known_[identity] = result;
    return result;
  }

 private:
  static constexpr size_t kShortBytes = 64;

  std::string digest(Value value, int depth) {
    if (value.has_bytes()) return digest_of({std::string(value.bytes())});
    if (value.is(Kind::global)) return digest_of({full_name(value)});
    if (value.is(Kind::persistent)) return of_persistent_(value.items()[0]);
    const bool spells_set = value.is(Kind::call) &&
                            (value.name() == "set" || value.name() == "frozenset") &&
                            value.arguments().size() == 1 && value.arguments()[0].is(Kind::list);
    if (spells_set) return of_set(value.arguments()[0], depth);
    const bool unordered = value.is(Kind::dict) || value.is(Kind::set) || value.is(Kind::frozenset);
    return of_items(value, unordered, depth);
  }

  /// The digest of the set that is made from `list`. It is kept, since many sets may be made from
  /// one list.
  std::string of_set(Value list, int depth) {
    const auto [known, is_new] = known_sets_.emplace(&list.node(), "cycle");
    if (!is_new) return known->second;
    std::string result = of_items(list, /*unordered=*/true, depth);
    known_sets_[&list.node()] = result;
    return result;
  }

  std::string of_items(Value value, bool unordered, int depth) {
    std::vector<std::string> parts;
    for (size_t i = 0; i < value.items().size(); ++i) {
      // A dict's key and its value make one part, so that sorting keeps them together.
      if (!value.is(Kind::dict) || i % 2 == 0) parts.emplace_back();
      const std::string part = of(value.items()[i], depth + 1);
      append_sized(parts.back(), part);
    }
    if (unordered) std::sort(parts.begin(), parts.end());
    return digest_of(parts);
  }

  static std::string digest_of(const std::vector<std::string>& parts) {
    Sha256 hash;
    for (const std::string& part : parts) hash.add(part);
    return hash.finish();
  }

  const std::function<std::string(Value)>& of_persistent_;
  std::unordered_map<const void*, std::string> known_;
  std::unordered_map<const Node*, std::string> known_sets_;
};

}  // namespace

std::string fingerprint(Value root, const std::function<std::string(Value id)>& of_persistent) {
  return Fingerprinter(of_persistent).of(root, 0);
}

}  // namespace shardkit::pickle
