#include "formats/dcp/stock_classes.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "formats/common/garbled_names.hpp"
#include "formats/pickle/access.hpp"
#include "lib/base/text.hpp"
#include "lib/numeric/dtype.hpp"

namespace shardkit::dcp {
namespace {

using pickle::Kind;
using pickle::ObjectPart;
using pickle::Value;

/// How the objects of a stock class are pickled. The order matters: the dataclasses come first, and
/// the forms up to `enumeration` are those of DCP's own classes.
enum class Form : std::uint8_t {
  dataclass,    ///< Its fields are a dict that is its state, or else the arguments of a call.
  properties,   ///< A dataclass whose state is a tuple.
  enumeration,  ///< A call with the number of a member.
  size,         ///< A call with a tuple of integers.
  layout,       ///< A call with the name of a layout.
  path,         ///< A call with strings.
  constant,     ///< No class at all, but a value such as a dtype.
};

struct StockClass {
  std::string_view module;
  std::string_view name;
  Form form = Form::dataclass;
  /// The fields of a dataclass that have no default and that a load reads.
  std::array<std::string_view, 3> fields = {};
  /// The numbers of an enumeration's first and last members.
  std::array<int64_t, 2> members = {};
};

constexpr std::string_view kMetadata = "torch.distributed.checkpoint.metadata";
constexpr std::string_view kFilesystem = "torch.distributed.checkpoint.filesystem";
constexpr std::string_view kPlanner = "torch.distributed.checkpoint.planner";
constexpr std::string_view kShardedTensor = "torch.distributed._shard.sharded_tensor.metadata";
constexpr std::string_view kMegatron = "megatron.core.dist_checkpointing.strategies.torch";
constexpr std::string_view kOlmo = "olmo_core.distributed.checkpoint.filesystem";

constexpr std::array<std::string_view, 3> kStorageFields = {"relative_path", "offset", "length"};

constexpr auto kStockClasses = std::to_array<StockClass>({
    {kMetadata, "Metadata", Form::dataclass, {"state_dict_metadata"}},
    {kMetadata, "TensorStorageMetadata", Form::dataclass, {"properties", "size", "chunks"}},
    {kMetadata, "BytesStorageMetadata"},
    {kMetadata, "ChunkStorageMetadata", Form::dataclass, {"offsets", "sizes"}},
    {kMetadata, "MetadataIndex", Form::dataclass, {"fqn"}},
    {kMetadata, "StorageMeta"},
    {kMetadata, "TensorProperties", Form::properties},
    {kMetadata, "_MEM_FORMAT_ENCODING", Form::enumeration, {}, {0, 2}},
    {kFilesystem, "_StorageInfo", Form::dataclass, kStorageFields},
    {kFilesystem, "_StoragePrefix"},
    {kPlanner, "SavePlan"},
    {kPlanner, "WriteItem"},
    {kPlanner, "TensorWriteData"},
    {kPlanner, "BytesIOWriteData"},
    {kPlanner, "WriteItemType", Form::enumeration, {}, {1, 3}},
    {kShardedTensor, "TensorProperties", Form::properties},
    {kShardedTensor, "MEM_FORMAT_ENCODING", Form::enumeration, {}, {0, 2}},
    {"torch", "Size", Form::size},
    {"torch", "strided", Form::constant},
    {"torch", "contiguous_format", Form::constant},
    {"torch.serialization", "_get_layout", Form::layout},
    {"pathlib", "PosixPath", Form::path},
    {"pathlib", "WindowsPath", Form::path},
    {"pathlib._local", "PosixPath", Form::path},
    {"pathlib._local", "WindowsPath", Form::path},
    {kMegatron, "MCoreMetadata", Form::dataclass, {"state_dict_metadata"}},
    {kMegatron, "MCoreSavePlan"},
    {kOlmo, "_StorageInfo", Form::dataclass, kStorageFields},
});

constexpr StockClass kAnyDType{"torch", "dtype", Form::constant};

constexpr std::array<std::string_view, 8> kLayouts = {
    "torch.strided",    "torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc",
    "torch.sparse_bsr", "torch.sparse_bsc", "torch._mkldnn",    "torch.jagged"};

/// The row of a global, or of an object's class; null if that is no stock class.
const StockClass* find_stock_class(Value value) {
  const std::string_view module = value.module();
  const std::string_view name = value.name();
  for (const StockClass& stock : kStockClasses) {
    if (stock.name == name && stock.module == module) return &stock;
  }
  return module == "torch" && find_dtype(name) ? &kAnyDType : nullptr;
}

bool has_control_character(std::string_view text) {
  return std::ranges::any_of(text, [](unsigned char letter) { return letter < ' '; });
}

[[noreturn]] void throw_garbled(std::string_view found, std::string_view known) {
  throw_damage("it names {}, which is {} with a damaged byte", quote(found), quote(known));
}

/// Throws Fault if a global that is in no row is one that is, but for a byte.
void require_ungarbled(Value global) {
  const std::string name = pickle::full_name(global);
  if (global.module().empty() || global.name().empty() || has_control_character(name)) {
    throw_damage("it names {}, which Python cannot import", quote(shorten(name, 100)));
  }
  for (const StockClass& stock : kStockClasses) {
    if ((global.module() == stock.module && differs_in_one_byte(global.name(), stock.name)) ||
        (global.name() == stock.name && differs_in_one_byte(global.module(), stock.module))) {
      throw_garbled(name, fmt::format("{}.{}", stock.module, stock.name));
    }
  }
  if (differs_in_one_byte(global.module(), "torch") && find_dtype(global.name())) {
    throw_garbled(name, fmt::format("torch.{}", global.name()));
  }
  constexpr size_t kLongestDTypeBytes = 32;
  if (global.module() != "torch" || global.name().size() > kLongestDTypeBytes) return;
  // A dtype can only be looked up by its name, so each flip is tried in turn.
  std::string flipped(global.name());
  for (char& letter : flipped) {
    for (int bit = 0; bit < 8; ++bit) {
      letter = static_cast<char>(letter ^ (1 << bit));
      if (find_dtype(flipped) && is_garbled_dtype(global.name(), flipped)) {
        throw_garbled(name, "torch." + flipped);
      }
      letter = static_cast<char>(letter ^ (1 << bit));
    }
  }
}

/// Whether a global that is in no row has the name of a stock class, as a fork's own class may.
/// "Metadata" is too common a word to count.
bool has_stock_name(Value global) {
  return global.name() != "Metadata" &&
         std::ranges::find(kStockClasses, global.name(), &StockClass::name) != kStockClasses.end();
}

/// Whether an index has `text` as something else than the module of a fork: as a class, a field, a
/// layout, a data file, or a module that no fork of DCP adds to.
bool is_stock_word(std::string_view text) {
  const auto has_it = [&](const StockClass& stock) {
    return stock.name == text || std::ranges::count(stock.fields, text) > 0 ||
           (stock.module == text && stock.form > Form::enumeration);
  };
  return std::ranges::any_of(kStockClasses, has_it) || std::ranges::count(kLayouts, text) > 0 ||
         text == "index" || text.ends_with(".distcp");
}

[[noreturn]] void throw_no_module(std::string_view text) {
  throw_damage("it takes a class of PyTorch's from {}, which is no module that has it",
               quote(shorten(text, 100)));
}

[[noreturn]] void throw_unmakable(Value object) {
  throw_damage("its pickle has {} that Python cannot make from what it is given",
               pickle::describe_kind(object));
}

class ClassChecker {
 public:
  explicit ClassChecker(const std::vector<Value>& globals) {
    std::set<std::pair<std::string_view, std::string_view>> others;
    for (const Value& global : globals) {
      if (const StockClass* stock = find_stock_class(global)) {
        stock_classes_.emplace(&global.node(), stock);
      } else if (others.emplace(global.module(), global.name()).second) {
        require_ungarbled(global);
        if (has_stock_name(global)) fork_modules_.insert(global.module());
        if (global.module() == kMetadata || global.module() == kFilesystem) {
          note_unknown(pickle::full_name(global));
        }
      }
    }
    for (const Value& global : globals) {
      if (fork_modules_.contains(global.name())) throw_no_module(global.name());
    }
    for (const std::string_view module : fork_modules_) {
      if (is_stock_word(module)) throw_no_module(module);
    }
  }

  std::vector<std::string> run(Value root) {
    // Each container is left for its items and taken up again, so that the stack stays as shallow
    // as the values, and each is checked while it is still in the cache.
    std::vector<std::span<const Value>> unvisited{{&root, 1}};
    while (!unvisited.empty()) {
      std::span<const Value>& rest = unvisited.back();
      while (!rest.empty() && !has_parts(rest.front())) rest = rest.subspan(1);
      if (rest.empty()) {
        unvisited.pop_back();
        continue;
      }
      const Value value = rest.front();
      rest = rest.subspan(1);
      if (value.node().shared && !seen_.insert(&value.node()).second) continue;
      if (check(value)) unvisited.emplace_back(value.items());
    }
    return {unknown_.begin(), unknown_.end()};
  }

 private:
  static bool has_parts(const Value& value) { return value.has_node() && !value.is(Kind::global); }

  void note_unknown(std::string_view name) {
    constexpr size_t kMostNamed = 8;
    if (unknown_.size() < kMostNamed) unknown_.insert(printable(shorten(name, 100)));
  }

  [[nodiscard]] const StockClass* class_of(Value object) const {
    const Value callee = object.part(ObjectPart::callee);
    if (!callee.is(Kind::global)) return nullptr;
    const auto found = stock_classes_.find(&callee.node());
    return found != stock_classes_.end() ? found->second : nullptr;
  }

  /// Returns whether the value's items still have to be visited.
  bool check(Value value) {
    if (value.is(Kind::persistent)) throw_damage("its pickle refers to a storage");
    if (value.is(Kind::dict)) check_keys(value.items());
    if (!fork_modules_.empty()) require_no_fork_module(value.items());
    if (!value.is_object()) return true;
    const StockClass* stock = class_of(value);
    if (stock == nullptr) {
      // A call such as getattr() may give a class, but nothing that a stock class makes is one.
      const Value callee = value.part(ObjectPart::callee);
      if (!callee.is(Kind::global) && (!callee.is_object() || class_of(callee) != nullptr)) {
        throw_damage("its pickle calls {}", pickle::describe_kind(callee));
      }
      return true;
    }
    if (!fits(value, *stock)) throw_unmakable(value);
    return stock->form == Form::dataclass || stock->form == Form::properties;
  }

  /// A pickle spells a module once and then refers to it by a number. If that number is damaged,
  /// the module is the very string that the index has elsewhere, such as a key.
  void require_no_fork_module(const pickle::Values& items) const {
    for (const Value& item : items) {
      if (!item.is(Kind::text) || item.text().size() > limits::kKeyBytes) continue;
      const auto module = fork_modules_.find(item.text());
      if (module != fork_modules_.end() && module->data() == item.text().data()) {
        throw_no_module(*module);
      }
    }
  }

  void check_keys(const pickle::Values& items) const {
    for (size_t i = 0; i < items.size(); i += 2) {
      const Value key = items[i];
      if (!key.has_node()) continue;
      const StockClass* stock = key.is_object() ? class_of(key) : nullptr;
      // Of the stock dataclasses, only the frozen one is ever a key.
      const bool is_mutable_object =
          stock != nullptr && stock->form <= Form::properties && stock->name != "MetadataIndex";
      if (key.is(Kind::list) || key.is(Kind::dict) || key.is(Kind::set) || is_mutable_object) {
        throw_damage("its pickle has {} as the key of a dict", pickle::describe_kind(key));
      }
    }
  }

  bool fits(Value object, const StockClass& stock) {
    if (!object.part(ObjectPart::list_items).is(Kind::none) ||
        !object.part(ObjectPart::dict_items).is(Kind::none)) {
      return false;
    }
    const Value state = object.part(ObjectPart::state);
    const pickle::Values& arguments = object.arguments();
    const bool is_plain_call = object.is(Kind::call) && state.is(Kind::none);
    const bool has_one_argument = is_plain_call && arguments.size() == 1;
    switch (stock.form) {
      case Form::dataclass: return has_fields(object, stock);
      case Form::properties: return is_plain_call || is_state_of_properties(state);
      case Form::enumeration:
        return has_one_argument && arguments[0].is(Kind::integer) &&
               arguments[0].integer() >= stock.members[0] &&
               arguments[0].integer() <= stock.members[1];
      case Form::size:
        return is_plain_call && arguments.size() <= 1 &&
               are_all(pickle::shape_items(object), Kind::integer);
      case Form::layout: return has_one_argument && is_layout(arguments[0]);
      case Form::path:
        require_nesting(static_cast<int>(arguments.size()));
        return is_plain_call && are_all(arguments, Kind::text);
      case Form::constant: break;
    }
    return false;
  }

  static bool are_all(std::span<const Value> values, Kind kind) {
    return std::ranges::all_of(values, [&](const Value& value) { return value.is(kind); });
  }

  static bool has_fields(Value object, const StockClass& stock) {
    const Value state = object.part(ObjectPart::state);
    if (!state.is(Kind::none) && !state.is(Kind::dict) && !state.is(Kind::tuple)) return false;
    for (size_t i = 0; i < stock.fields.size() && !stock.fields[i].empty(); ++i) {
      static_cast<void>(pickle::get_field(object, stock.fields[i], i));
    }
    return true;
  }

  /// The state is the dtype, the layout, requires_grad, the memory format and pin_memory. Later
  /// versions add the strides, and may add more.
  [[nodiscard]] bool is_state_of_properties(Value state) const {
    enum : size_t { kMemoryFormat = 3, kStrides = 5 };
    if (!state.is(Kind::tuple) || state.items().size() < kStrides) return false;
    const pickle::Values& items = state.items();
    const Value strides = items.size() > kStrides ? items[kStrides] : Value();
    const Value format = items[kMemoryFormat];
    if (!format.is(Kind::call) || (!strides.is(Kind::none) && !strides.has_node())) return false;
    const StockClass* stock = class_of(format);
    return stock == nullptr || stock->form == Form::enumeration;
  }

  bool is_layout(Value name) {
    if (!name.is(Kind::text)) return false;
    if (std::ranges::find(kLayouts, name.text()) != kLayouts.end()) return true;
    for (const std::string_view known : kLayouts) {
      if (differs_in_one_byte(name.text(), known)) throw_garbled(name.text(), known);
    }
    note_unknown(name.text());
    return name.text().starts_with("torch.") && !has_control_character(name.text());
  }

  std::unordered_map<const pickle::Node*, const StockClass*> stock_classes_;  ///< By global.
  std::unordered_set<const pickle::Node*> seen_;  ///< The shared nodes that have been visited.
  /// The modules that are said to have a class of a stock name, and are not known to.
  std::set<std::string_view> fork_modules_;
  std::set<std::string> unknown_;
};

}  // namespace

std::vector<std::string> check_classes(const pickle::Decoded& index) {
  return ClassChecker(index.globals).run(index.root);
}

void require_class(Value object, std::string_view name) {
  if (object.name() != name && find_stock_class(object) != nullptr) {
    throw_damage("its pickle has {} where a {} belongs", pickle::describe_kind(object), name);
  }
}

}  // namespace shardkit::dcp
