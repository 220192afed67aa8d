/// What each entry is to the job that saved it.
#include "lib/format/entry_roles.hpp"

#include <doctest/doctest.h>

#include "shardkit/inspect.hpp"
#include "tests/support/helpers.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::testing {
namespace {

struct EntryWithRole {
  EntryInfo info;
  EntryRole role;
};

EntryInfo matrix_at(const std::string& key) { return {.key = key, .shape = {2, 2}}; }
EntryInfo scalar_at(const std::string& key, DType dtype) { return {.key = key, .dtype = dtype}; }
EntryInfo object_at(const std::string& key) { return {.key = key, .is_tensor = false}; }

/// Makes one state dict of the entries, and checks the role that each is given.
void check_roles(const std::vector<EntryWithRole>& rows, EntryRole of_part = EntryRole::weight) {
  std::vector<Entry> entries;
  for (const EntryWithRole& row : rows) entries.emplace_back(row.info);
  StateDict state_dict = state_dict_of(entries);
  give_roles(state_dict, of_part);
  for (const EntryWithRole& row : rows) {
    INFO(row.info.key);
    CHECK(std::string(to_string(state_dict.entry(row.info.key).role)) ==
          std::string(to_string(row.role)));
  }
}

TEST_CASE("the state beside param_groups is an optimizer's, whatever it is called") {
  check_roles({{object_at("solver.param_groups.0.lr"), EntryRole::setting},
               {matrix_at("solver.state.w.velocity"), EntryRole::optimizer_state},
               {scalar_at("solver.state.w.step", DType::float32), EntryRole::counter},
               {matrix_at("solver.statement"), EntryRole::weight},
               {matrix_at("rnn.state.w"), EntryRole::weight}});
  check_roles({{object_at("param_groups"), EntryRole::setting},
               {matrix_at("state.0.velocity"), EntryRole::optimizer_state}});
  check_roles({{object_at("my_param_groups"), EntryRole::setting},
               {matrix_at("my_state.w"), EntryRole::weight}});
}

TEST_CASE("every tensor of an optimizer's part is its state") {
  check_roles({{matrix_at("w"), EntryRole::optimizer_state},
               {scalar_at("step", DType::float32), EntryRole::counter},
               {object_at("lr"), EntryRole::setting}},
              EntryRole::optimizer_state);
}

TEST_CASE("where there is no structure, the whole words of a key give its role") {
  check_roles({{matrix_at("optimizer.w"), EntryRole::optimizer_state},
               {matrix_at("w.exp_avg_sq"), EntryRole::optimizer_state},
               {matrix_at("optim.fc.weight_scale"), EntryRole::optimizer_state},
               {matrix_at("bn.running_mean"), EntryRole::buffer},
               {matrix_at("fc.weight_scale_inv"), EntryRole::scale},
               {scalar_at("bn.num_batches_tracked", DType::int64), EntryRole::counter},
               {scalar_at("logit_scale", DType::float32), EntryRole::weight},
               {matrix_at("optimal.weight"), EntryRole::weight},
               {matrix_at("upscaler.weight"), EntryRole::weight},
               {matrix_at("partial_fc.weight"), EntryRole::weight},
               {matrix_at("h.0.attn.bias"), EntryRole::weight}});
}

TEST_CASE("state that counts the steps of each parameter is an optimizer's without its groups") {
  check_roles({{scalar_at("solver.state.0.step", DType::float32), EntryRole::counter},
               {matrix_at("solver.state.0.sum"), EntryRole::optimizer_state},
               {scalar_at("rnn.state.step", DType::int64), EntryRole::counter},
               {matrix_at("rnn.state.w"), EntryRole::weight}});
}

TEST_CASE("the names of training state count only outside a model") {
  check_roles({{matrix_at("lr_scheduler.base_lrs"), EntryRole::training_state},
               {scalar_at("best_loss", DType::float32), EntryRole::training_state},
               {matrix_at("scheduler.net.table"), EntryRole::weight},
               {matrix_at("scaler.weight"), EntryRole::weight},
               {matrix_at("model.scheduler.table"), EntryRole::weight}});
  check_roles({{matrix_at("history"), EntryRole::training_state},
               {matrix_at("fc.weight"), EntryRole::weight}},
              EntryRole::training_state);
}

TEST_CASE("a key belongs to a rank if it has others beside it, or if its word is a sure one") {
  check_roles({{matrix_at("rng.rank_0"), EntryRole::per_rank_state},
               {matrix_at("rng.rank_1"), EntryRole::per_rank_state},
               {object_at("dataloader.dp_rank_3"), EntryRole::per_rank_state},
               {matrix_at("low_rank_8.weight"), EntryRole::weight},
               {matrix_at("lora_rank_8.weight"), EntryRole::weight},
               {matrix_at("lora_rank_16.weight"), EntryRole::weight}});
}

TEST_CASE("a role outlasts a rename") {
  const TempFolder work;
  const Box whole{{0}, {2}};
  write_state_dict(CountingStateDict().add("optim.w", {2}, {whole}).add("w", {2}, {whole}).get(),
                   work / "in");
  const auto renamed = open_checkpoint(work / "in", {.rename = {"^optim=model", "^w$=optim.v"}});
  std::map<std::string, EntryRole> roles;
  for (const EntryDetails& entry : inspect(*renamed).entries) roles[entry.key] = entry.role;
  CHECK(roles.at("model.w") == EntryRole::optimizer_state);
  CHECK(roles.at("optim.v") == EntryRole::weight);

  // An entry that has no role yet gets one, and the others keep theirs.
  Entry known(matrix_at("optim.v"));
  known.role = EntryRole::weight;
  StateDict mixed = state_dict_of({known, Entry(matrix_at("optim.u"))});
  give_roles(mixed);
  CHECK(mixed.entry("optim.v").role == EntryRole::weight);
  CHECK(mixed.entry("optim.u").role == EntryRole::optimizer_state);
}

}  // namespace
}  // namespace shardkit::testing
