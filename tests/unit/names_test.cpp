/// Names as words and numbers, and what the frameworks' profiles make of them.
#include <doctest/doctest.h>

#include <random>

#include "lib/base/name.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"

namespace shardkit::testing {
namespace {

TEST_CASE("a name is taken apart into its series and its numbers") {
  struct Row {
    std::string text;
    std::string series;
    std::vector<int64_t> values;
    std::string unnumbered;
  };
  const std::vector<Row> rows = {
      {"", "", {}, ""},
      {"100", "#", {100}, ""},
      {"rng_0.pt", "rng_#.pt", {0}, "rng.pt"},
      {"iter_0000050", "iter_#", {50}, "iter"},
      {"epoch=3-step=120.ckpt", "epoch=#-step=#.ckpt", {3, 120}, "epoch=-step=.ckpt"},
      {"bf16_zero_pp_rank_2", "bf16_zero_pp_rank_#", {2}, "bf16_zero_pp_rank"},
      {"model-FP8", "model-FP8", {}, "model-FP8"},
      {"checkpoint16", "checkpoint#", {16}, "checkpoint"},
      {"fp17", "fp#", {17}, "fp"},
      {"s-99999999999999999999", "s-#", {std::numeric_limits<int64_t>::max()}, "s"}};
  for (const Row& row : rows) {
    INFO(row.text);
    const Name name(row.text);
    CHECK(name.series() == row.series);
    CHECK(name.values() == row.values);
    CHECK(name.unnumbered() == row.unnumbered);
  }
  CHECK(Name("rng_0.pt").shown_series() == "rng_*.pt");
}

TEST_CASE("a word is found only whole, in any case") {
  struct Row {
    std::string word;
    std::vector<std::string> with;
    std::vector<std::string> without;
  };
  const std::vector<Row> rows = {
      {"tmp", {"tmp", "step-5.tmp", "TMP_5", "tmp5", "myTmpStep"}, {"lstmp", "tmpl", "LSTMP", ""}},
      {"scaler", {"scaler.pt", "grad_scaler", "GradScaler"}, {"upscaler", "scalers"}},
      {"optim", {"optim.pt", "model_optim_rng.pt"}, {"optimal", "optimizer"}}};
  for (const Row& row : rows) {
    const std::string pattern = "*" + row.word + "*";
    for (const std::string& text : row.with) {
      CHECK_MESSAGE(Name(text).has_word(row.word), text);
      CHECK_MESSAGE(Name(text).matches(pattern), text);
    }
    for (const std::string& text : row.without) {
      CHECK_FALSE_MESSAGE(Name(text).has_word(row.word), text);
      CHECK_FALSE_MESSAGE(Name(text).matches(pattern), text);
    }
  }
}

TEST_CASE("a pattern covers the whole name, and a word leaves with its sign") {
  CHECK(Name("step-12").matches("step-#"));
  CHECK_FALSE(Name("step-12.pt").matches("step-#"));
  CHECK_FALSE(Name("step-").matches("step-#"));
  CHECK_FALSE(Name("step-x").matches("step-#"));
  CHECK(Name("tmp-step-5").series_without("tmp") == "step-#");
  CHECK(Name("step-5.tmp").series_without("tmp") == "step-#");
  CHECK(Name("lstmp-5").series_without("tmp") == "lstmp-#");
}

TEST_CASE("the profiles tell the names that they know from innocent ones") {
  struct Row {
    Named kind;
    std::vector<std::string> known;
    std::vector<std::string> innocent;
  };
  const std::vector<Row> rows = {
      {Named::unfinished,
       {"step-5.tmp", "tmp-checkpoint-5", "step-5.partial", "step5-tmp"},
       {"partial_fc", "partial_fc-5.pt", "lstmp", "lstmp.pt", "template"}},
      {Named::training_state,
       {"scaler.pt", "GradScaler.pt", "lr_scheduler.bin", "rng_state_0.pth"},
       {"upscaler", "upscaler.pt", "resampler.pt", "attn.bias", "training.pt"}},
      {Named::optimizer,
       {"optim", "optimizer.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"},
       {"optimal", "optimal.pt", "optimized_model.pt", "optimus"}},
      {Named::piece, {"mp_rank_01", "consolidated.00.pth"}, {"temp_rank_01", "lora_rank_8"}}};
  for (const Row& row : rows) {
    for (const std::string& text : row.known) {
      CHECK_MESSAGE(frameworks().says(row.kind, Name(text)) != nullptr, text);
    }
    for (const std::string& text : row.innocent) {
      CHECK_MESSAGE(frameworks().says(row.kind, Name(text)) == nullptr, text);
    }
  }
}

TEST_CASE("a number is a rank or a step only after the word for one") {
  const RankInName of_key = frameworks().rank_in_key("layers.2.loader.dp_rank_3").value();
  CHECK(of_key.series == "layers.2.loader.dp_rank_*");
  CHECK(of_key.rank == 3);
  const RankInName of_file = frameworks().rank_of_file("step-1/rng_state_7.pth").value();
  CHECK(of_file.series == "step-1/rng_state_*.pth");
  CHECK(of_file.rank == 7);
  for (const std::string text : {"lora_rank_8", "crank_2", "ranking_3", "rank", "h.0.attn.bias"}) {
    CHECK_FALSE_MESSAGE(frameworks().rank_in_key(text), text);
    CHECK_FALSE_MESSAGE(frameworks().rank_of_file(text), text);
  }
  for (const std::string text : {"global_step10", "epoch=3", "1200"}) {
    CHECK_MESSAGE(frameworks().counts_steps(Name(text)), text);
  }
  for (const std::string text : {"deep_3", "timestep_5", "lora_rank_8"}) {
    CHECK_FALSE_MESSAGE(frameworks().counts_steps(Name(text)), text);
  }
}

TEST_CASE("a name that is made of random words and numbers has just those") {
  const std::vector<std::string> words = {"tmp", "lstmp", "scaler", "upscaler", "step", "steps"};
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    std::string text;
    std::vector<std::string> used;
    std::vector<int64_t> values;
    for (size_t left = 1 + random() % 5; left > 0; --left) {
      if (random() % 3 == 0) {
        text += fmt::format("{:03}", values.emplace_back(random() % 2000));
      } else {
        text += used.emplace_back(words[random() % words.size()]);
      }
      text += "_-.="[random() % 4];
    }
    INFO(text);
    const Name name(text);
    REQUIRE(name.values() == values);
    REQUIRE(name.matches(name.series()));
    for (const Name::Number& number : name.numbers()) {
      REQUIRE(std::stoll(text.substr(number.begin, number.end - number.begin)) == number.value);
    }
    for (const std::string& word : words) {
      const bool is_used = std::ranges::count(used, word) > 0;
      REQUIRE(name.has_word(word) == is_used);
      REQUIRE(name.matches("*" + word + "*") == is_used);
    }
  }
}

}  // namespace
}  // namespace shardkit::testing
