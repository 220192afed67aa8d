/// The shortcuts that large indexes take give what the plain ways give.
#include <doctest/doctest.h>

#include <cstring>
#include <random>

#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"
#include "lib/base/in_order.hpp"
#include "lib/base/json_cursor.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/position_index.hpp"
#include "lib/base/shared_vector.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/state_dict/path.hpp"

namespace shardkit::testing {
namespace {

/// Reads {"name": {"s": TEXT, "c": COUNTS, ...}, ...} in the way that a header is read. Other
/// fields become null.
Json read_by_cursor(std::string_view text) {
  JsonCursor cursor(text, JsonDialect::strict);
  Json root = Json::object();
  cursor.for_each_member("it", [&](std::string_view key) {
    Json& fields = root[std::string(key)] = Json::object();
    cursor.for_each_member("it", [&](std::string_view name) {
      Json& field = fields[std::string(name)];
      if (name == "s") {
        field = cursor.take_string("it");
      } else if (name == "c") {
        field = cursor.take_counts("it");
      } else {
        cursor.skip_value();
      }
    });
  });
  cursor.require_end();
  return root;
}

Json read_by_tree(std::string_view text) {
  // The parser takes a zero byte for the end of the text.
  if (!Json::accept(text) || text.find('\0') != text.npos) throw_damage("it is no JSON");
  Json root = parse_json(text);
  static_cast<void>(json_object(root, "it"));
  for (auto& [key, fields] : root.get_ref<Json::object_t&>()) {
    static_cast<void>(json_object(fields, "it"));
    for (auto& [name, field] : fields.get_ref<Json::object_t&>()) {
      if (name == "s") {
        static_cast<void>(json_string(field, "it"));
      } else if (name == "c") {
        static_cast<void>(json_counts(field, "it"));
      } else {
        field = nullptr;
      }
    }
  }
  return root;
}

TEST_CASE("the JSON cursor takes just the documents that a strict parser takes") {
  const std::string sound =
      R"({"a": {"s": "x", "c": [0, 10], "o": [1.5, {"]": null}]}, "\u00e9\"é": {"c": [], "s": "\n"},)"
      "\n \"b\": {}} ";
  using namespace std::string_view_literals;
  constexpr auto kLetters = "{}[]\",:\\/*01.-eab sc\n\xff\0"sv;
  const auto outcome = [](const auto& read, std::string_view text) {
    try {
      return dump_json(read(text));
    } catch (const Fault& fault) {
      return std::string(std::strstr(fault.what(), "given twice") != nullptr ? "repeats"
                                                                             : "refused");
    }
  };
  REQUIRE(outcome(read_by_cursor, sound) != "refused");
  std::mt19937 random(1);
  int taken = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::string text = sound;
    for (size_t edits = 1 + random() % 2; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 2, random() % 2,
                   kLetters[random() % kLetters.size()]);
    }
    const std::string wanted = outcome(read_by_tree, text);
    // The cursor leaves a repeated name to its caller.
    if (wanted == "repeats") continue;
    REQUIRE_MESSAGE(outcome(read_by_cursor, text) == wanted, text);
    taken += wanted != "refused" ? 1 : 0;
  }
  CHECK(taken > 2000);
}

TEST_CASE("a pickle that is used up as it is decoded keeps its strings") {
  pickle::Encoder out;
  out.protocol().op(pickle::Op::empty_list);
  for (int batch = 0; batch < 100; ++batch) {
    out.op(pickle::Op::mark).text(std::string(batch * 100, static_cast<char>('a' + batch % 26)));
    for (int i = 0; i < 7000; ++i) out.real(i);
    out.op(pickle::Op::appends);
  }
  const std::string pickled = out.op(pickle::Op::stop).take();
  std::string used = pickled;
  pickle::Document document;
  const pickle::Value whole = pickle::decode(pickled, document).root;
  const pickle::Value spent = pickle::decode_consuming(used, document, nullptr, /*threads=*/1).root;
  CHECK(std::ranges::count(used, '\0') > std::ranges::count(pickled, '\0') + 500'000);
  for (size_t i = 0; i < whole.items().size(); i += 7001) {
    CHECK((spent.items()[i].text() == whole.items()[i].text()));
  }
}

TEST_CASE("a packed path comes back as it was, whether or not it spells its key") {
  const std::vector<NestingPath> paths = {
      {},
      {""},
      {"a.b", "", PathStep::position(10), PathStep::integer_key(-3), "10"},
      {"a", PathStep::other_key("None", "N")},
      {std::string(255, 'x'), "y"},
      {std::string(256, 'x'), "y"}};
  for (const NestingPath& path : paths) {
    for (const std::string& key : {join_path(path), join_path(path) + ".more", std::string("a")}) {
      CHECK((PackedPath(path, key).unpack(key) == path));
      CHECK(PackedPath(path, key).empty() == path.empty());
    }
  }
}

TEST_CASE("an index of positions tells items with one hash apart, as it grows") {
  PositionIndex index;
  const auto is = [](size_t wanted) { return [=](size_t position) { return position == wanted; }; };
  CHECK(!index.find(0, is(0)));
  for (size_t i = 0; i < 1000; ++i) REQUIRE(index.find_or_add(~(i / 10), i, is(i)) == i);
  for (size_t i = 0; i < 1000; ++i) REQUIRE(index.find_or_add(~(i / 10), 5000, is(i)) == i);
  CHECK(!index.find(~size_t{3}, is(40)));
}

TEST_CASE("a change to a list leaves its copies as they were, at any length") {
  for (int length = 1; length < 10; ++length) {
    SharedVector<int> list;
    std::vector<int> wanted;
    for (int item = 0; item < length; ++item) {
      list.push_back(item);
      wanted.push_back(item);
    }
    SharedVector<int> changed = list;
    changed.own(0) = -1;
    SharedVector<int> longer = list;
    longer.push_back(-2);
    CHECK(std::ranges::equal(list, wanted));
    CHECK(changed[0] == -1);
    CHECK(longer.at(length) == -2);
    CHECK(std::ranges::equal(std::span(longer).first(length), wanted));
    CHECK_THROWS_AS(static_cast<void>(list.at(length)), std::out_of_range);
  }
}

TEST_CASE("a restored document encodes as it did before it was changed") {
  pickle::Document document;
  const pickle::Value inner = document.make(pickle::Kind::list, {document.text("kept")});
  const pickle::Value root = document.make(pickle::Kind::tuple, {inner, pickle::integer(1), inner});
  WorkBudget budget(kMiB, "it");
  const std::string before = pickle::encode(root, budget);
  const pickle::Document::Snapshot snapshot = document.snapshot();
  for (int round = 0; round < 2; ++round) {
    inner.items().resize(1000, document.text("added"));
    root.items().erase(root.items().begin());
    root.items()[0] = document.copy(inner);
    document.restore(snapshot);
    CHECK(pickle::encode(root, budget) == before);
    CHECK(document.node_count() == 2);
  }
}

TEST_CASE("values that are prepared side by side are used in order, up to the first failure") {
  const auto prepare = [](size_t task) {
    if (task % 50 == 49) throw_cannot_run("task {} failed", task);
    return task;
  };
  std::vector<size_t> used;
  const auto use = [&](size_t, Prepared<size_t>& value) { used.push_back(value.get()); };
  CHECK_THROWS_WITH(prepare_and_use_in_order(200, 8, prepare, use), "task 49 failed");
  CHECK(used.size() == 49);
  CHECK(std::ranges::is_sorted(used));
}

TEST_CASE("entries that share their holding get the owners that item by item planning gives") {
  constexpr int kRanks = 5;
  Holding rows{.boxes = BoxList(1)};
  for (int rank = 0; rank < 3; ++rank) rows.add(Box{{2 * rank}, {2}}, rank);
  Holding moved = rows;
  moved.ranks.own(2) = 4;
  std::vector<Entry> entries;
  Layout layout{.world_size = kRanks};
  std::vector<RankPlan> plans(kRanks);
  entries.reserve(12);
  layout.holdings.reserve(12);
  for (int i = 0; i < 12; ++i) {
    const Entry& entry = entries.emplace_back(EntryInfo{.key = std::to_string(i), .shape = {6}});
    const Holding& holding = layout.holdings.emplace_back(i % 2 == 0 ? hold_everywhere(entry)
                                                          : i < 7    ? rows
                                                                     : moved);
    for (int rank = 0; holding.everywhere && rank < kRanks; ++rank) {
      plans[rank].push_back({&entry, holding.boxes[0], ItemType::tensor});
    }
    for (size_t k = 0; k < holding.ranks.size(); ++k) {
      plans[holding.ranks[k]].push_back({&entry, holding.boxes[k]});
    }
  }
  deduplicate(plans, Balance::by_bytes);
  const SavePlan planned = make_save_plan(entries, layout, Balance::by_bytes);
  for (const Entry& wanted : make_global_plan(plans).entries) {
    const Entry& found = planned.entries.at(std::stoul(wanted.key));
    CHECK((found.boxes() == wanted.boxes()));
    CHECK(std::ranges::equal(found.chunks(), wanted.chunks(), {}, &Chunk::rank, &Chunk::rank));
  }
}

TEST_CASE("keys fold only where the sets of their inner numbers are equal") {
  const std::vector<LabelledKey> keys = {{"l.10.e.1"},     {"l.2.e.0"},  {"l.2.e.1"},
                                         {"l.10.e.0"},     {"l.3.e.0"},  {"l.02.e.0"},
                                         {"l.4.e.0", "x"}, {"w1.rank3"}, {"w1.rank4"}};
  std::vector<std::pair<std::string, std::vector<size_t>>> rows;
  for (const FoldedKeys& row : fold_keys(keys)) rows.emplace_back(row.pattern, row.members);
  const decltype(rows) wanted = {{"l.02.e.0", {5}},
                                 {"l.{2,10}.e.{0..1}", {1, 2, 3, 0}},
                                 {"l.3.e.0", {4}},
                                 {"l.4.e.0", {6}},
                                 {"w1.rank{3..4}", {7, 8}}};
  CHECK((rows == wanted));
}

}  // namespace
}  // namespace shardkit::testing
