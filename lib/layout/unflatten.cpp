#include "lib/layout/unflatten.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "lib/model/flat_space.hpp"
#include "lib/model/index_check.hpp"
#include "lib/model/sharding.hpp"
#include "lib/read/record_reader.hpp"
#include "lib/support/crc.hpp"
#include "lib/text/format.hpp"
#include "shardkit/checkpoint.hpp"

namespace shardkit {
namespace {

/// An entry that is laid out as one unit: its flat parameter, or one moment of its optimizer.
struct FlatEntry {
  const FlatUnit* unit = nullptr;
  /// What stands before and after a parameter's name in the key of its part.
  std::string prefix;
  std::string moment;
};

/// By stored key.
std::map<std::string, FlatEntry> find_flat_entries(const Checkpoint& checkpoint,
                                                   std::span<const FlatUnit> units) {
  std::map<std::string, const FlatUnit*, std::less<>> by_name;
  std::map<std::string, const FlatUnit*, std::less<>> by_index;
  for (const FlatUnit& unit : units) {
    by_name.emplace(unit.name, &unit);
    if (!by_index.emplace(std::to_string(unit.optimizer_index), &unit).second) {
      throw_cannot_run("--flat-params gives two units the number {}", unit.optimizer_index);
    }
  }
  std::map<std::string, FlatEntry> found;
  for (const Entry& entry : checkpoint.entries) {
    if (!is_flat(entry)) continue;
    const std::string_view key = entry.stored_key;
    const bool is_moment = !key.ends_with("_flat_param");
    const std::string_view stem = is_moment ? key.substr(0, key.rfind('.')) : key;
    const auto& names = stem.ends_with("_flat_param") ? by_name : by_index;
    // The longest end of the key that names a unit; what is before it is the state dict's prefix.
    size_t start = 0;
    while (start <= stem.size() && !names.contains(stem.substr(start))) {
      start = std::min(stem.find('.', start), stem.size()) + 1;
    }
    const bool is_root_by_default = start <= stem.size() && stem.substr(start) == "_flat_param" &&
                                    std::count(stem.begin(), stem.end(), '.') > (is_moment ? 2 : 1);
    if (start > stem.size() || is_root_by_default) {
      throw_cannot_run("--flat-params has no unit for {}", quote(key));
    }
    found.emplace(
        key, FlatEntry{names.find(stem.substr(start))->second, std::string(stem.substr(0, start)),
                       std::string(key.substr(std::min(stem.size() + 1, key.size())))});
  }

  return found;
}

void require_fit(const Entry& entry, const FlatUnit& unit, int world_size) {
  const int64_t length = entry.shape[0];
  if (length != unit.used_elements() && length != unit.padded(world_size) &&
      length != unit.described_elements) {
    throw_cannot_run(
        "--flat-params does not fit: {} has {} elements, but the parameters of {} take {}",
        quote(entry.key), entry.shape[0], quote(unit.name), unit.used_elements());
  }
}

/// A chunk that shows zeros however large its box is.
Chunk add_zeros(Checkpoint& checkpoint) {
  const std::string zeros(16, '\0');
  const uint32_t file =
      checkpoint.add_file({.content = std::make_shared<MemoryBytes>(zeros), .synthetic = true});
  return {.record = checkpoint.add_record(
              {.stored = {0, std::ssize(zeros)}, .file = file, .crc = crc_of(zeros), .bare = true}),
          .view = checkpoint.add_view({.strides = {0}})};
}

/// Adds entries to a checkpoint that are views of its flat ones.
class Unflattener {
 public:
  explicit Unflattener(Checkpoint& checkpoint)
      : checkpoint_(checkpoint),
        source_(checkpoint, runtime_),
        reader_(source_),
        entries_(checkpoint) {}

  void add_parts(const Entry& flat, const FlatEntry& role) {
    const std::optional<FlatSpace> space = space_of(flat);
    const auto add = [&](const FlatParam& param, const std::string& name) {
      Entry part =
          make_entry({.key = role.prefix + name + (role.moment.empty() ? "" : "." + role.moment),
                      .dtype = flat.dtype,
                      .shape = param.shape});
      part.path = path_of_part(flat, role, name);
      part.split_dim = param.shape.empty() ? std::nullopt : std::optional<size_t>(0);
      part.unusable = !space;
      if (!keys.insert(part.key).second)
        throw_cannot_run("--flat-params names {} twice", quote(part.key));
      const size_t position = entries_.declare(std::move(part), "");
      if (!space) return;
      space->carve(checkpoint_, entries_, position,
                   {.flat_begin = param.offset,
                    .length = volume(param.shape),
                    .memory_order = param.memory_order()});
    };
    for (const FlatParam& param : role.unit->params) {
      add(param, param.name);
      for (const auto& [tied, stored] : role.unit->shared) {
        if (stored == param.name && role.moment.empty()) add(param, tied);
      }
    }
  }

  /// Adds the flat entry again with `length` elements, of which those from `used` on are zeros.
  void add_resized(const Entry& flat, int64_t used, int64_t length) {
    const std::optional<FlatSpace> space = space_of(flat);
    Entry resized = flat;
    resized.shape = {length};
    resized.unusable = !space;
    resized.split_dim = 0;
    const size_t position = entries_.declare(std::move(resized), "");
    if (space) space->carve(checkpoint_, entries_, position, {.length = used});
    if (length > used) {
      entries_.add_chunk(position, Box{{used}, {length - used}}, add_zeros(checkpoint_));
    }
  }

  /// Those of the parts that were added.
  std::set<std::string> keys;

 private:
  static NestingPath path_of_part(const Entry& flat, const FlatEntry& role,
                                  const std::string& name) {
    NestingPath path;
    for (const PathStep& step : flat.path) {
      if (!path.empty() && join_path(path).size() + 1 >= role.prefix.size()) break;
      path.push_back(step);
    }
    if (path.empty() || join_path(path) + "." != role.prefix) {
      if (flat.path.empty()) return {};
      return {role.prefix + name + (role.moment.empty() ? "" : "." + role.moment)};
    }
    path.emplace_back(name);
    if (!role.moment.empty()) path.emplace_back(role.moment);
    return path;
  }

  /// Nothing, and a finding about the whole checkpoint, if the flat entry is damaged.
  std::optional<FlatSpace> space_of(const Entry& flat) {
    Findings findings;
    if (!flat.unusable) check_geometry(flat, /*report_gaps=*/!checkpoint_.incomplete, findings);
    FlatSpace space;
    try {
      for_each_copy(flat, [&](ChunkRef ref) {
        if (ref.box().empty() || flat.unusable || findings.has_errors()) return;
        Chunk chunk = ref.chunk();
        if (chunk.view == kNone) chunk.view = checkpoint_.add_view(view_of_record(ref));
        space.add(ref.box().begin(0), ref.box().size(0), chunk);
      });
    } catch (const DamagedError& damage) {
      findings.add(damage.findings()[0]);
    }
    for (const Finding& finding : findings.listed()) checkpoint_.findings.push_back({finding, {}});
    if (flat.unusable || findings.has_errors()) return std::nullopt;
    return space;
  }

  View view_of_record(ChunkRef chunk) {
    // A record that cannot be read is reported under the parameters' names.
    if (!checkpoint_.can_read(chunk.chunk().record)) return {.strides = {1}};
    const TensorHeader header =
        blaming(checkpoint_, chunk, [&] { return reader_.peek_header(chunk); });
    if (!header.foreign_type.empty()) {
      throw_cannot_run("{} is a {}, and cannot be unflattened", quote(chunk.entry->key),
                       printable(header.foreign_type));
    }
    return header.view;
  }

  Checkpoint& checkpoint_;
  Runtime runtime_;
  Source source_;
  RecordReader reader_;
  EntryAssembler entries_;
};

}  // namespace

bool is_flat(const Entry& entry) {
  if (!entry.is_tensor || entry.shape.size() != 1) return false;
  const std::string_view key = entry.stored_key;
  return entry.joined_from_ranks || key.ends_with("_flat_param") ||
         key.substr(0, key.rfind('.')).ends_with("_flat_param");
}

void unflatten(Checkpoint& checkpoint, std::span<const FlatUnit> units) {
  const std::map<std::string, FlatEntry> roles = find_flat_entries(checkpoint, units);
  if (roles.empty() && !checkpoint.incomplete) {
    throw_cannot_run("--flat-params does not apply: {} holds no flat parameter",
                     printable(checkpoint.path));
  }
  const int world_size = ranks_of(checkpoint);
  Unflattener unflattener(checkpoint);
  std::vector<Entry> stored = std::exchange(checkpoint.entries, {});
  for (const Entry& entry : stored) {
    const auto role = roles.find(entry.stored_key);
    if (role == roles.end()) continue;
    require_fit(entry, *role->second.unit, world_size);
    unflattener.add_parts(entry, role->second);
  }
  // Under use_orig_params FSDP also stores one rank's fragment under each parameter's name.
  for (Entry& entry : stored) {
    if (!roles.contains(entry.stored_key) && !unflattener.keys.contains(entry.key)) {
      checkpoint.entries.push_back(std::move(entry));
    }
  }
  for (IndexFinding& found : checkpoint.findings) {
    if (!found.keys.empty() && roles.contains(found.keys[0])) found.keys.clear();
  }
}

void repad(Checkpoint& checkpoint, std::span<const FlatUnit> units, int world_size) {
  const std::map<std::string, FlatEntry> roles = find_flat_entries(checkpoint, units);
  const int old_world_size = ranks_of(checkpoint);
  Unflattener unflattener(checkpoint);
  std::vector<Entry> stored = std::exchange(checkpoint.entries, {});
  for (Entry& entry : stored) {
    const auto role = roles.find(entry.stored_key);
    if (role == roles.end()) {
      checkpoint.entries.push_back(std::move(entry));
      continue;
    }
    const FlatUnit& unit = *role->second.unit;
    require_fit(entry, unit, old_world_size);
    unflattener.add_resized(
        entry, unit.used_elements(),
        entry.joined_from_ranks ? unit.padded(world_size) : unit.elements(world_size));
  }
}

}  // namespace shardkit
