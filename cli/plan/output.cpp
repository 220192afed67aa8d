#include "cli/plan/output.hpp"

#include "cli/json_output.hpp"
#include "cli/table.hpp"
#include "cli/wrap.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {
namespace {

/// Prints how much each rank writes. If there are many ranks, neighbours with equal cells share a
/// row.
void print_ranks(Console& console, const std::vector<RankLoad>& loads) {
  constexpr size_t kMostListed = 16;
  int64_t total = 0;
  for (const RankLoad& load : loads) total += load.bytes;
  const auto cells = [&](size_t rank) {
    const double share = total > 0
                             ? 100.0 * static_cast<double>(loads[rank].bytes) *
                                   static_cast<double>(loads.size()) / static_cast<double>(total)
                             : 0;
    return std::vector<std::string>{format_bytes(loads[rank].bytes),
                                    format_count(loads[rank].items), fmt::format("{:.0f}%", share)};
  };

  const bool folds = !console.verbose && loads.size() > kMostListed;
  Table table({{"rank"},
               {"bytes", Align::right},
               {"items", Align::right},
               {"of even share", Align::right}});
  size_t first = 0;
  while (first < loads.size()) {
    std::vector<std::string> row = cells(first);
    size_t last = first;
    while (folds && last + 1 < loads.size() && cells(last + 1) == row) ++last;
    row.insert(row.begin(),
               first == last ? std::to_string(first) : fmt::format("{}..{}", first, last));
    table.add(std::move(row));
    first = last + 1;
  }
  table.print(console);
}

void print_items(Console& console, const Plan& report, int rank) {
  const auto size_of = [](std::optional<int64_t> bytes) {
    return bytes ? format_bytes(*bytes) : "object";
  };
  Table writes({{fmt::format("rank {} writes", rank)}, {"box"}, {"bytes", Align::right}});
  for (const PlannedItem& write : report.ranks[rank]) {
    writes.add({printable(write.key), format_box(write.box), size_of(write.bytes)});
  }
  writes.print(console);
  console.line();

  Table reads({{fmt::format("rank {} reads", rank)},
               {"box"},
               {"bytes", Align::right},
               {"from chunk"},
               {"of rank", Align::right}});
  for (const PlannedRead& read : report.reads) {
    reads.add({printable(read.key), format_box(read.box), size_of(read.bytes),
               format_box(read.chunk), std::to_string(read.from_rank)});
  }
  reads.print(console);
}

void print_load_cost(Console& console, const Plan& report) {
  const std::string after = format_bytes(report.load_bytes_after);
  if (!report.load_bytes_now) {
    console.line(
        fmt::format("PyTorch cannot load it so as it is; after resharding it reads {}.", after));
    return;
  }
  console.line(fmt::format("To load it so, PyTorch reads {} now, and {} after resharding.",
                           format_bytes(*report.load_bytes_now), after));
  if (report.gains.value()) return;
  const bool saves_headers = report.load_bytes_after < *report.load_bytes_now;
  console.line(
      wrap(fmt::format(
               "Resharding would gain nothing{}: no rank reads an element that it does not need.",
               saves_headers ? " but fewer bytes of record headers" : ""),
           Console::width(), 0));
}

std::string verb_of(FileAction::Kind kind) {
  std::string verb(to_string(kind));
  std::ranges::replace(verb, '_', ' ');
  return verb;
}

}  // namespace

Json plan_json(const Plan& report, std::optional<int> rank) {
  Json out = {{"world_size", report.ranks.size()},
              {"ranks", Json::array()},
              {"load_bytes_now", report.load_bytes_now ? Json(*report.load_bytes_now) : Json()},
              {"load_bytes_after", report.load_bytes_after},
              {"gains", report.gains.value_or(true)},
              {"actions", actions_json(report.actions)},
              {"key_actions", key_actions_json(report.key_actions)}};
  for (size_t i = 0; i < report.ranks.size(); ++i) {
    out["ranks"].push_back(
        {{"rank", i}, {"bytes", report.loads[i].bytes}, {"items", report.loads[i].items}});
  }
  if (!rank) return out;
  out["writes"] = Json::array();
  out["reads"] = Json::array();
  for (const PlannedItem& write : report.ranks[*rank]) {
    out["writes"].push_back(
        {{"key", write.key}, {"part", write.part}, {"box", box_json(write.box)}});
  }
  for (const PlannedRead& read : report.reads) {
    out["reads"].push_back({{"key", read.key},
                            {"part", read.part},
                            {"box", box_json(read.box)},
                            {"chunk", box_json(read.chunk)},
                            {"from_rank", read.from_rank}});
  }
  return out;
}

void print_plan(Console& console, const Plan& report, std::optional<int> rank) {
  print_actions(console, report.actions);
  print_key_actions(console, report.key_actions);
  if (std::ranges::count(report.actions, FileAction::Kind::rewrite, &FileAction::kind) == 0) {
    return console.line("No part has ranks, so resharding would only copy.");
  }
  if (rank) {
    print_items(console, report, *rank);
  } else {
    print_ranks(console, report.loads);
  }
  if (report.load_bytes_after == 0) return;
  console.line();
  print_load_cost(console, report);
}

Json actions_json(const std::vector<FileAction>& actions) {
  Json list = Json::array();
  for (const FileAction& action : actions) {
    list.push_back(
        {{"file", action.file}, {"action", to_string(action.kind)}, {"reason", action.reason}});
  }
  return list;
}

void print_actions(Console& console, const std::vector<FileAction>& actions) {
  const auto is_rewrite = [](const FileAction& one) {
    return one.kind == FileAction::Kind::rewrite;
  };
  if (!console.verbose && std::ranges::all_of(actions, is_rewrite)) return;
  std::vector<LabelledKey> files;
  for (const FileAction& action : actions) {
    files.push_back({action.file, fmt::format("{} {}", to_string(action.kind), action.reason)});
  }
  Table table({{"file"}, {"action"}, {"why", Align::prose}});
  for (const FoldedKeys& row : fold_keys(files)) {
    const FileAction& action = actions[row.members[0]];
    table.add({row.pattern, verb_of(action.kind), printable(action.reason)});
  }
  table.print(console);
  console.line();
}

Json key_actions_json(const std::vector<KeyAction>& actions) {
  Json list = Json::array();
  for (const KeyAction& action : actions) {
    list.push_back({{"part", action.part},
                    {"keys", action.keys},
                    {"action", to_string(action.kind)},
                    {"reason", action.reason}});
  }
  return list;
}

void print_key_actions(Console& console, const std::vector<KeyAction>& actions) {
  if (actions.empty()) return;
  Table table({{"keys"}, {"action"}, {"why", Align::prose}});
  for (const KeyAction& action : actions) {
    const std::string part = action.part == "." ? "" : printable(action.part) + ": ";
    // A few long keys would push the other columns off the screen.
    constexpr size_t kWidest = 160;
    std::string keys = summarize_keys(action.keys);
    if (keys.size() > kWidest) keys = summarize_keys(action.keys, /*most_patterns=*/1);
    table.add({part + keys, verb_of(action.kind), printable(action.reason)});
  }
  table.print(console);
  console.line();
}

void print_flat_shards(Console& console, std::span<const FlatUnitShards> units, int world_size) {
  for (const FlatUnitShards& unit : units) {
    const int64_t shard_elements = unit.padded_elements / world_size;
    if (&unit != units.data()) console.line();
    console.line(fmt::format("{}: {}, {} a rank", console.paint(Style::bold, printable(unit.name)),
                             count_of(unit.elements, "element"), format_count(shard_elements)));
    Table table({{"parameter"},
                 {"shape"},
                 {"rank", Align::right},
                 {"holds elements"},
                 {"at", Align::right}});
    for (const FlatRankShard& shard : unit.shards) {
      const std::string rank = std::to_string(shard.rank);
      for (const FlatPiece& piece : shard.pieces) {
        table.add({printable(piece.name), format_shape(piece.shape), rank,
                   fmt::format("{}:{}", piece.begin, piece.end),
                   std::to_string(piece.offset_in_shard)});
      }
      if (shard.padding > 0) {
        table.add({"(padding)", format_shape(Shape{shard.padding}), rank, "",
                   std::to_string(shard_elements - shard.padding)});
      }
    }
    table.print(console);
  }
}

Json flat_shards_json(std::span<const FlatUnitShards> units) {
  Json list = Json::array();
  for (const FlatUnitShards& unit : units) {
    Json ranks = Json::array();
    for (const FlatRankShard& shard : unit.shards) {
      Json params = Json::array();
      for (const FlatPiece& piece : shard.pieces) {
        params.push_back({{"name", piece.name},
                          {"shape", piece.shape},
                          {"strides", piece.strides},
                          {"begin", piece.begin},
                          {"end", piece.end},
                          {"offset_in_shard", piece.offset_in_shard}});
      }
      ranks.push_back(
          {{"rank", shard.rank}, {"params", std::move(params)}, {"padding", shard.padding}});
    }
    list.push_back({{"name", unit.name},
                    {"numel", unit.elements},
                    {"padded_numel", unit.padded_elements},
                    {"ranks", std::move(ranks)}});
  }
  return list;
}

}  // namespace shardkit::cli
