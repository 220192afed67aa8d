#include "lib/format/quantization.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit {
namespace {

/// No library packs its codes into 64 bits, which is the width of PyTorch's indices.
bool has_dtype_of_codes(const Entry& entry) {
  if (!entry.is_tensor || entry.shape.empty() || entry.dtype == DType::boolean) return false;
  const int64_t width = element_bytes(entry.dtype);
  return is_floating(entry.dtype) ? width == 1 : width < int{sizeof(int64_t)};
}

/// The part of a name before its word for a scale: "up" for "up_scales", and an empty text for
/// "absmax1". Nothing if it has no such word.
std::optional<std::string> stem_of_scale(std::string_view name) {
  const Name parsed(name);
  for (const std::string& word : frameworks().words(WordList::scale)) {
    if (!parsed.has_word(word)) continue;
    std::string stem(name.substr(0, lower_case(name).find(word)));
    if (stem.ends_with('_')) stem.pop_back();
    return stem;
  }
  return std::nullopt;
}

bool is_named_like_codes(std::string_view key) {
  return frameworks().matches_word(WordList::codes, Name(last_name_of(key)));
}

/// A tensor subclass may be saved as its private fields. This is "up.weight" for
/// "up.weight._data", and the key itself for most others.
std::string_view without_fields(std::string_view key) {
  std::string_view owner = key;
  while (last_name_of(owner).starts_with('_')) owner = module_of(owner);
  return owner.size() < key.size() && is_named_like_codes(owner) ? owner : key;
}

/// The tensors directly in one module that may be codes.
struct CodesOfModule {
  std::map<std::string_view, size_t> positions;  ///< By their last names.
  bool has_quantized_weight = false;
  /// The module has a scale whose name does not say which tensor it is for.
  bool has_bare_scale = false;
};

class QuantizationFinder {
 public:
  explicit QuantizationFinder(std::span<const Entry> entries)
      : entries_(entries), found_(entries.size()) {}

  std::vector<InQuantization> run() && {
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (has_dtype_of_codes(entries_[i])) add_possible_codes(i);
    }
    for (size_t i = 0; i < entries_.size() && !modules_.empty(); ++i) {
      if (entries_[i].is_tensor && found_[i] == InQuantization::none && claims_codes(entries_[i])) {
        found_[i] = InQuantization::scale;
      }
    }
    for (const auto& [name, module] : modules_) {
      if (!module.has_bare_scale) continue;
      for (const auto& [last_name, position] : module.positions) {
        // A mask or a random state may lie beside a norm's scale, but not in an optimizer.
        if (role_by_words(entries_[position].key) == EntryRole::optimizer_state ||
            std::ranges::count(parameter_and_slot(entries_[position].key), '.') > 1) {
          found_[position] = InQuantization::codes;
        }
      }
    }
    return std::move(found_);
  }

 private:
  void add_possible_codes(size_t position) {
    const Entry& entry = entries_[position];
    if (stem_of_scale(last_name_of(entry.key))) return;
    const std::string_view key = without_fields(entry.key);
    CodesOfModule& module = modules_[module_of(key)];
    module.positions.emplace(last_name_of(key), position);
    const bool is_weight = entry.shape.size() > 1 && is_named_like_codes(key);
    if (is_weight || is_floating(entry.dtype) || is_quantized(entry.dtype)) {
      found_[position] = InQuantization::codes;
    }
    module.has_quantized_weight = module.has_quantized_weight || is_weight;
  }

  /// Whether the entry is a scale. The codes that it names are then marked.
  bool claims_codes(const Entry& entry) {
    const std::string_view owner = module_of(entry.key);
    if (const auto above = modules_.find(module_of(owner)); above != modules_.end()) {
      const auto codes = above->second.positions.find(last_name_of(owner));
      if (codes != above->second.positions.end() &&
          found_[codes->second] == InQuantization::codes) {
        return true;
      }
      // A layer may keep its scales in quantizers, which are modules of their own.
      if (above->second.has_quantized_weight && !above->first.empty() &&
          stem_of_scale(last_name_of(entry.key))) {
        return true;
      }
    }
    const auto beside = modules_.find(owner);
    if (beside == modules_.end()) return false;
    CodesOfModule& module = beside->second;
    const std::string_view name = last_name_of(entry.key);
    const std::optional<std::string> stem = stem_of_scale(name);
    if (!stem) {
      // A quantized layer has no other floats than its scales and its bias. The top of a state dict
      // is no layer.
      return module.has_quantized_weight && !owner.empty() && is_floating(entry.dtype) &&
             !frameworks().has_word(WordList::parameter, Name(name));
    }
    if (stem->empty()) {
      module.has_bare_scale = true;
      return module.has_quantized_weight ||
             found_[module.positions.begin()->second] == InQuantization::codes;
    }
    const auto codes = module.positions.lower_bound(*stem);
    if (codes != module.positions.end() && codes->first.starts_with(*stem)) {
      found_[codes->second] = InQuantization::codes;
      return true;
    }
    return module.has_quantized_weight && !owner.empty();
  }

  std::span<const Entry> entries_;
  std::vector<InQuantization> found_;
  std::unordered_map<std::string_view, CodesOfModule> modules_;
};

}  // namespace

std::vector<InQuantization> find_quantization(std::span<const Entry> entries) {
  return QuantizationFinder(entries).run();
}

}  // namespace shardkit
