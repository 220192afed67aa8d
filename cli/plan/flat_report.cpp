#include "cli/plan/flat_report.hpp"

#include "cli/table.hpp"
#include "lib/base/json.hpp"
#include "lib/base/text.hpp"

namespace shardkit::cli {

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
