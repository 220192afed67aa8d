#include "cli/plan/report.hpp"

#include "cli/json_output.hpp"
#include "cli/table.hpp"
#include "cli/wrap.hpp"
#include "formats/planning.hpp"
#include "lib/model/sharding.hpp"
#include "lib/plan/load_plan.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {

PlanReport::PlanReport(const Checkpoint& checkpoint, const Layout& layout, const SavePlan& plan,
                       std::optional<int> rank)
    : plan_(plan),
      rank_(rank),
      loads_(loads_by_rank(plan.entries, plan.world_size)),
      cost_(estimate_load(checkpoint, layout, plan)) {
  if (rank) {
    reads_ = make_load_plan(checkpoint.entries, entries_held_by(checkpoint.entries, layout, *rank),
                            false);
  }
}

Json PlanReport::document() const {
  Json out = {{"world_size", plan_.world_size},
              {"ranks", Json::array()},
              {"load_bytes_now", cost_.now ? Json(*cost_.now) : Json()},
              {"load_bytes_after", cost_.after},
              {"gains", cost_.gains}};
  for (const RankLoad& load : loads_) {
    out["ranks"].push_back(
        {{"rank", &load - loads_.data()}, {"bytes", load.bytes}, {"items", load.items}});
  }
  if (!rank_) return out;
  out["writes"] = Json::array();
  out["reads"] = Json::array();
  for_each_write([&](const Entry& entry, BoxView box) {
    out["writes"].push_back({{"key", entry.key}, {"box", box_json(box)}});
  });
  for_each_read([&](ChunkRef stored, BoxView region) {
    out["reads"].push_back({{"key", stored.entry->key},
                            {"box", box_json(region)},
                            {"chunk", box_json(stored.box())},
                            {"from_rank", stored.chunk().rank}});
  });
  return out;
}

void PlanReport::print(Console& console) const {
  if (rank_) {
    print_items(console);
  } else {
    print_ranks(console);
  }
  console.line();
  const std::string after = format_bytes(cost_.after);
  if (!cost_.now) {
    return console.line(
        fmt::format("PyTorch cannot load it so as it is; after resharding it reads {}.", after));
  }
  console.line(fmt::format("To load it so, PyTorch reads {} now, and {} after resharding.",
                           format_bytes(*cost_.now), after));
  if (!cost_.gains) {
    console.line(
        wrap(fmt::format(
                 "Resharding would gain nothing{}: no rank reads an element that it does not need.",
                 cost_.after < *cost_.now ? " but fewer bytes of record headers" : ""),
             Console::width(), 0));
  }
}

void PlanReport::print_ranks(Console& console) const {
  int64_t total = 0;
  for (const RankLoad& load : loads_) total += load.bytes;
  Table table({"rank", "bytes ", "items ", "of even share "});
  const auto cells = [&](size_t rank) {
    const double share = total > 0 ? 100.0 * static_cast<double>(loads_[rank].bytes) *
                                         plan_.world_size / static_cast<double>(total)
                                   : 0;
    return std::vector<std::string>{"", format_bytes(loads_[rank].bytes),
                                    format_count(loads_[rank].items),
                                    fmt::format("{:.0f}%", share)};
  };
  for (size_t first = 0, last = 0; first < loads_.size(); first = ++last) {
    std::vector<std::string> row = cells(first);
    while (!console.verbose && loads_.size() > 16 && last + 1 < loads_.size() &&
           cells(last + 1) == row) {
      ++last;
    }
    row[0] = first == last ? std::to_string(first) : fmt::format("{}..{}", first, last);
    table.add(std::move(row));
  }
  table.print(console);
}

void PlanReport::print_items(Console& console) const {
  const auto size_of = [](const Entry& entry, BoxView box) {
    return entry.is_tensor ? format_bytes(entry.box_bytes(box)) : "object";
  };
  Table writes({fmt::format("rank {} writes", *rank_), "box", "bytes "});
  for_each_write([&](const Entry& entry, BoxView box) {
    writes.add({printable(entry.key), to_string(box), size_of(entry, box)});
  });
  writes.print(console);
  console.line();
  Table reads({fmt::format("rank {} reads", *rank_), "box", "bytes ", "from chunk", "of rank "});
  for_each_read([&](ChunkRef stored, BoxView region) {
    reads.add({printable(stored.entry->key), to_string(region), size_of(*stored.entry, region),
               to_string(stored.box()), std::to_string(stored.chunk().rank)});
  });
  reads.print(console);
}

}  // namespace shardkit::cli
