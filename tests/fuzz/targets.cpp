#include "tests/fuzz/targets.hpp"

#include <stdexcept>

#include "formats/common/yaml.hpp"
#include "formats/pickle/access.hpp"
#include "formats/pickle/decode.hpp"
#include "formats/pickle/encode.hpp"
#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/value_text.hpp"
#include "formats/torch_save/records.hpp"
#include "formats/torch_save/zip_writer.hpp"
#include "lib/base/json.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/frameworks.hpp"
#include "lib/inventory/checkpoint.hpp"
#include "lib/inventory/run.hpp"
#include "lib/layout/flat_params.hpp"
#include "lib/layout/layout.hpp"
#include "lib/layout/layout_file.hpp"
#include "lib/layout/save_plan.hpp"
#include "lib/transform/rename.hpp"
#include "shardkit/compare.hpp"
#include "shardkit/plan.hpp"
#include "shardkit/validate.hpp"
#include "tests/fuzz/condensing.hpp"
#include "tests/fuzz/mapping.hpp"
#include "tests/fuzz/writers.hpp"
#include "tests/support/memory_store.hpp"

namespace shardkit::fuzz {
namespace {

template <class Work>
bool accepts(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error&) {
    return false;
  }
}

void require_invariant(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

/// Does with a sound checkpoint what the other commands would.
void use(const Checkpoint& checkpoint, ValidationLevel level, const Runtime& runtime) {
  int64_t bytes = 0;
  for (const Part& part : checkpoint.inventory().parts) {
    const PartView view = checkpoint.readable_view(part);
    if (ranks_of(*view.shown) > 64) return;
    for (const Entry& entry : view.shown->entries()) bytes += entry.tensor_bytes();
  }
  // A stride of 0 lets a few bytes stand for a tensor that takes minutes to read.
  const bool reads_values = level == ValidationLevel::deep && bytes < kMiB;
  require_invariant(
      compare(checkpoint, checkpoint, {.metadata_only = !reads_values}, runtime).empty(),
      "a checkpoint differs from itself");
  static_cast<void>(make_plan(checkpoint, {.write = {.layout = {.world_size = 3}}}, runtime));
  if (reads_values) {
    static_cast<void>(inspect(checkpoint, {.digests = true, .statistics = true}, runtime));
  }
}

/// Opens the files as a checkpoint, validates it, and uses it if it is sound.
bool exercise(std::map<std::string, std::string> files, const std::string& path,
              ValidationLevel level) {
  bool sound = false;
  return accepts([&] {
           const Runtime runtime{{.threads = 1, .memory_bytes = 8 * kMiB}};
           const auto checkpoint = open_checkpoint(
               path, {}, runtime, std::make_shared<testing::MemoryStore>(std::move(files)));
           sound = validate(*checkpoint, {.level = level}, runtime).ok;
           if (sound) use(*checkpoint, level, runtime);
         }) &&
         sound;
}

/// Also as the pickle of a zip with a true CRC, which no mutation of a whole zip would get past.
std::string zip_around(std::string_view pickled) {
  zip::Layout zip;
  std::string bytes = zip.add_preamble(pickled);
  bytes += zip.add_whole("data/0", std::string(24, '\1'));
  bytes += zip.add_whole("data/1", std::string(4, '\2'));
  return bytes + zip.directory();
}

bool fuzz_pickle(std::string_view bytes) {
  require_invariant(condensing_changes_nothing(bytes) != false, "condensing changes a value");
  exercise({{"a.pt", zip_around(bytes)}}, "in/a.pt", ValidationLevel::finite);
  exercise({{"model_world_size_1_rank_0.pt", zip_around(bytes)}}, "in", ValidationLevel::deep);
  exercise({{"zero_pp_rank_0_mp_rank_00_optim_states.pt", zip_around(bytes)},
            {"mp_rank_00_model_states.pt", zip_around(bytes)}},
           "in", ValidationLevel::headers);
  return accepts([&] {
    pickle::Document document;
    const pickle::Value root = pickle::decode(bytes, document).root;
    const auto decode_extent = [&] {
      pickle::decode(bytes.substr(0, pickle::find_extent(Slice(bytes), 0).length), document);
    };
    require_invariant(accepts(decode_extent), "a pickle does not end where its decoder stops");
    static_cast<void>(pickle::to_repr(root, 200));
    WorkBudget budget(std::ssize(bytes), "the pickle");
    const std::string written = pickle::encode(root, budget);
    require_invariant(accepts([&] { pickle::decode(written, document); }),
                      "we cannot read a pickle that we wrote");
    static_cast<void>(pickle::fingerprint(root, [](pickle::Value) { return "id"; }));
    accepts([&] { static_cast<void>(pickle::to_json_text(root, budget)); });
  });
}

bool fuzz_record(std::string_view bytes) {
  const Slice record(bytes);
  const std::unique_ptr<RecordParser> parser = torch_save::make_record_parser();
  accepts([&] { parser->read_tensor_head(bytes); });
  accepts([&] {
    const TensorHeader header = parser->read_tensor(record);
    require_invariant(range_within(header.data.bytes, record.size()),
                      "a tensor's data lies outside its record");
  });
  // As a whole file it may also be deflated, or in the pre-zip format.
  const bool is_file = exercise({{"a.pt", std::string(bytes)}}, "in/a.pt", ValidationLevel::deep);
  const bool is_record = accepts([&] {
    parser->read_contents(record);
    static_cast<void>(parser->value_as_text(record, "key", 200));
    for (const InnerTensor& tensor : parser->find_inner_floats(record).tensors) {
      require_invariant(range_within(tensor.header.data.bytes, record.size()),
                        "an inner tensor's data lies outside its record");
    }
  });
  return is_file || is_record;
}

bool fuzz_index(std::string_view bytes) {
  const std::string data(64 * kKiB, '\0');
  require_invariant(condensing_changes_nothing(bytes) != false, "condensing changes a value");
  const std::string padded = std::string(bytes) + std::string(kSkimmerPadding, '\0');
  exercise({{"__0.metadata", padded}, {"__1.metadata", padded}}, "in", ValidationLevel::metadata);
  return exercise({{".metadata", std::string(bytes)},
                   {"__0_0.distcp", data},
                   {"__1_0.distcp", data},
                   {"__2_0.distcp", data},
                   {"__3_0.distcp", data}},
                  "in", ValidationLevel::metadata);
}

bool fuzz_safetensors(std::string_view bytes) {
  return exercise({{"a.safetensors", std::string(bytes)}}, "in", ValidationLevel::deep);
}

bool fuzz_plan(std::string_view bytes) {
  return exercise({{"plan.json", std::string(bytes)}}, "in/plan.json", ValidationLevel::metadata);
}

bool fuzz_layout(std::string_view bytes) {
  return accepts([&] {
    const LayoutFile file = parse_layout_file("layout.json", bytes);
    if (file.mesh.world_size() > 64) return;
    const StateDict state_dict =
        testing::state_dict_of({Entry({.key = "table", .shape = {8, 8}}),
                                Entry({.key = "a.attention.wq.weight", .shape = {9, 5}}),
                                Entry({.key = "empty", .shape = {0, 3}}), Entry({.key = "step"})});
    Findings warnings;
    const SavePlan plan = make_save_plan(
        state_dict.entries(), apply_layout_file(file, state_dict, warnings), Balance::as_pytorch);
    Origin without_data = testing::origin_in_memory();
    without_data.has_data = false;
    const StateDict planned = testing::state_dict_of(plan.entries, without_data);
    require_invariant(validate(testing::checkpoint_of(planned)).ok,
                      "a layout gives a plan that does not validate");
  });
}

bool fuzz_flat_params(std::string_view bytes) {
  return accepts([&] {
    for (const FlatUnit& unit : parse_flat_params("flat_params.json", bytes)) {
      int64_t held = 0;
      for (int rank = 0; rank < 3; ++rank) {
        for (const FlatShard::Part& part : shard_of(unit, 3, rank).parts) {
          held += part.elements.size;
        }
      }
      for (const FlatParam& param : unit.params) held -= volume(param.shape);
      require_invariant(held == 0, "the ranks do not hold each element once");
    }
  });
}

bool fuzz_mapping(std::string_view bytes) {
  return accepts([&] { apply_mapping(bytes); });
}

/// Adds the profile to an empty set, and asks its rules about some names.
void use_profile(std::string_view text) {
  Frameworks rules;
  rules.add_profile("profile.json", text);
  for (const std::string path :
       {"tmp-step-10/mp_rank_01/rng_state_3.pth", "loader.dp_rank_2", ""}) {
    static_cast<void>(rules.says_training_state(path));
    static_cast<void>(rules.says_of_any(Named::step, path));
    static_cast<void>(rules.counts_steps(Name(path)));
    if (const std::optional<RankInName> found = rules.rank_of_file(path)) {
      require_invariant(glob_matches(found->series, path), "a file is not of its own series");
    }
  }
}

/// The same text as a JSON file, a YAML file, a run's pointer, a run's listing, a --rename rule and
/// a framework's profile.
bool fuzz_texts(std::string_view bytes) {
  const std::string text(bytes);
  const bool is_json = !find_json_fault(text);
  accepts([&] { static_cast<void>(parse_yaml(text)); });

  std::map<std::string, std::string> files{{"latest", text}};
  for (const std::string& line : split(text, '\n')) files.emplace(line + ".pt", "");
  const Folder run(std::make_shared<testing::MemoryStore>(std::move(files)), "run");
  accepts([&] { static_cast<void>(read_pointers(run)); });
  static_cast<void>(find_steps_among(split(text, '\n')));
  bool is_run = false;
  accepts([&] {
    is_run = !list_run(run, /*glob=*/"", [](const RunSeries&) { return false; }).steps.empty();
  });

  const bool is_rule =
      accepts([&] { static_cast<void>(RenameRule(text).apply("model.layers.10.wq.weight")); });
  const bool is_profile = accepts([&] { use_profile(text); });
  return is_json || is_run || is_rule || is_profile;
}

}  // namespace

const std::map<std::string, Target>& targets() {
  static const std::map<std::string, Target> all = {
      {"pickle", fuzz_pickle},           {"record", fuzz_record},   {"index", fuzz_index},
      {"safetensors", fuzz_safetensors}, {"layout", fuzz_layout},   {"plan", fuzz_plan},
      {"flat_params", fuzz_flat_params}, {"writers", fuzz_writers}, {"texts", fuzz_texts},
      {"mapping", fuzz_mapping}};
  return all;
}

}  // namespace shardkit::fuzz
