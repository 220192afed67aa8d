#include "cli/plan/flat_report.hpp"

#include "cli/table.hpp"
#include "lib/support/json.hpp"
#include "lib/text/format.hpp"

namespace shardkit::cli {

void print_flat_shards(Console& console, std::span<const FlatUnit> units, int world_size,
                       std::optional<int> only_rank) {
  for (const FlatUnit& unit : units) {
    if (&unit != units.data()) console.line();
    console.line(fmt::format("{}: {}, {} a rank", console.paint(Style::bold, printable(unit.name)),
                             count_of(unit.elements(world_size), "element"),
                             format_count(unit.padded(world_size) / world_size)));
    Table table({"parameter", "shape", "rank ", "holds elements", "at "});
    for (int rank = only_rank.value_or(0); rank <= only_rank.value_or(world_size - 1); ++rank) {
      const FlatShard shard = shard_of(unit, world_size, rank);
      for (const FlatShard::Part& part : shard.parts) {
        const FlatParam& param = unit.params[part.param];
        table.add(
            {printable(param.name), format_shape(param.shape), std::to_string(rank),
             fmt::format("{}:{}", part.elements.begin, part.elements.begin + part.elements.size),
             std::to_string(part.offset_in_shard)});
      }
      if (shard.padding > 0) {
        table.add({"(padding)", format_shape(Shape{shard.padding}), std::to_string(rank), "",
                   std::to_string(unit.padded(world_size) / world_size - shard.padding)});
      }
    }
    table.print(console);
  }
}

Json flat_shards_json(std::span<const FlatUnit> units, int world_size,
                      std::optional<int> only_rank) {
  Json list = Json::array();
  for (const FlatUnit& unit : units) {
    Json ranks = Json::array();
    for (int rank = only_rank.value_or(0); rank <= only_rank.value_or(world_size - 1); ++rank) {
      const FlatShard shard = shard_of(unit, world_size, rank);
      Json parts = Json::array();
      for (const FlatShard::Part& part : shard.parts) {
        const FlatParam& param = unit.params[part.param];
        parts.push_back({{"name", param.name},
                         {"shape", param.shape},
                         {"strides", param.strides()},
                         {"begin", part.elements.begin},
                         {"end", part.elements.begin + part.elements.size},
                         {"offset_in_shard", part.offset_in_shard}});
      }
      ranks.push_back({{"rank", rank}, {"params", std::move(parts)}, {"padding", shard.padding}});
    }
    list.push_back({{"name", unit.name},
                    {"numel", unit.elements(world_size)},
                    {"padded_numel", unit.padded(world_size)},
                    {"ranks", std::move(ranks)}});
  }
  return list;
}

}  // namespace shardkit::cli
