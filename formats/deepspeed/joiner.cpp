// The model files of a job with AutoTP or with experts. Each tensor-parallel rank saves its share
// of the module in a file, and each expert of each layer has a file of its own.
#include <algorithm>
#include <map>
#include <set>

#include "formats/common/formats.hpp"
#include "formats/common/pieces.hpp"
#include "formats/deepspeed/affine_map.hpp"
#include "formats/deepspeed/saved_job.hpp"
#include "formats/torch_save/archive.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr std::string_view kModulePrefix = "module.";
constexpr std::string_view kFileOfExpert = "layer_#_expert_#_mp_rank_#_model_states.pt";

bool is_file_of_module(const std::string& file) {
  return !match_numbers("mp_rank_#_model_states.pt", name_of(file)).empty();
}

bool is_file_of_expert(const std::string& file) {
  return !match_numbers(kFileOfExpert, name_of(file)).empty();
}

torch_save::Archive open_piece(const ModelPiece& piece) {
  return torch_save::Archive(piece.stored->origin().folder.open_existing(name_of(piece.file)));
}

int64_t count_in(Value mapping, std::string_view key, int64_t if_absent) {
  const Value count = item_or_none(mapping, key);
  if (!count.is(Kind::integer)) return if_absent;
  if (count.integer() < 1 || count.integer() > limits::kRanks) {
    throw_cannot_run("their {} is {}", key, count.integer());
  }
  return count.integer();
}

int64_t count_tensor_ranks(Value root) { return count_in(root, "mp_world_size", 1); }

bool has_experts(Value root) { return !is_falsy(item_or_none(root, "num_experts")); }

class ModulePlanner {
 public:
  explicit ModulePlanner(std::span<const ModelPiece> pieces)
      : pieces_(pieces), folder_(folder_of_pieces(pieces, /*depth=*/0)) {
    for (size_t number = 0; number < pieces.size(); ++number) {
      numbers_[pieces[number].file] = number;
    }
  }

  JoinPlan run() && {
    require_pieces(pieces_, {file_of_rank(0)}, "a job, which always has a rank 0");
    const torch_save::Archive first = open_piece(pieces_[numbers_.at(file_of_rank(0))]);
    const Value root = first.root();
    const int64_t ranks = count_tensor_ranks(root);
    refuse_other_parallelism(root, ranks);
    require_files(root, ranks);
    list_modules();
    add_module(root);
    add_experts();
    plan_.descriptions = {"buffer_names",        "checkpoint_parallel_dimensions",
                          "ds_autoep_layers",    "frozen_param_fragments",
                          "frozen_param_shapes", "mp_world_size",
                          "num_experts",         "param_shapes",
                          "shared_params",       "universal_checkpoint_info"};
    return std::move(plan_);
  }

 private:
  [[nodiscard]] std::string file_of_rank(int64_t rank) const {
    return fmt::format("{}mp_rank_{:02}_model_states.pt", folder_, rank);
  }

  static void refuse_other_parallelism(Value root, int64_t ranks) {
    if (count_in(item_or_none(root, "checkpoint_parallel_dimensions"), "pp_degree", 1) > 1) {
      throw_cannot_run("they are the stages of a pipeline, whose layers have no names");
    }
    if (!is_falsy(item_or_none(root, "ds_autoep_layers"))) {
      throw_cannot_run("AutoEP has replaced the model's layers of experts, which is not supported");
    }
    if (ranks > 1 && has_experts(root)) {
      throw_cannot_run("the files do not say how tensor parallelism cut the experts");
    }
  }

  /// A file that the job did not save is left from another, and must not pass for part of it.
  void require_files(Value root, int64_t ranks) const {
    std::set<std::string> wanted;
    for (int64_t rank = 0; rank < ranks; ++rank) wanted.insert(file_of_rank(rank));
    Shape counts;
    if (has_experts(root)) {
      const Value listed = item_or_none(root, "num_experts");
      if (!listed.is_sequence()) throw_cannot_run("their experts are saved in an older form");
      for (const Value count : listed.items()) counts.push_back(count.integer());
    }
    for (size_t layer = 0; layer < counts.size(); ++layer) {
      for (int64_t expert = 0; expert < counts[layer]; ++expert) {
        if (std::ssize(wanted) > limits::kRanks) throw_cannot_run("they have too many experts");
        wanted.insert(
            fmt::format("{}layer_{}_expert_{}_mp_rank_00_model_states.pt", folder_, layer, expert));
      }
    }
    const std::string job = counts.empty() ? "a job with " + count_of(ranks, "tensor-parallel rank")
                                           : "a job whose num_experts is " + format_shape(counts);
    require_pieces(pieces_, wanted, job);
    for (const ModelPiece& piece : pieces_) {
      if (wanted.contains(piece.file)) continue;
      throw_cannot_run("{} is no piece of {}", printable(piece.file), job);
    }
  }

  /// Finds each rank's piece, and the keys that all of them must have.
  void list_modules() {
    for (int64_t rank = 0; numbers_.contains(file_of_rank(rank)); ++rank) {
      ranks_.push_back(numbers_.at(file_of_rank(rank)));
      std::vector<std::string> names;
      for (const Entry& entry : pieces_[ranks_.back()].stored->entries()) {
        if (entry.key.starts_with(kModulePrefix)) {
          names.push_back(entry.key.substr(kModulePrefix.size()));
        }
      }
      if (names.empty()) throw_cannot_run("{} has no module", printable(file_of_rank(rank)));
      if (rank == 0) names_ = names;
      if (std::ranges::is_permutation(names, names_)) continue;
      throw_cannot_run("{} and {} have different keys", printable(file_of_rank(0)),
                       printable(file_of_rank(rank)));
    }
  }

  [[nodiscard]] std::vector<const Entry*> shares_of(const std::string& name) const {
    std::vector<const Entry*> shares;
    for (const size_t number : ranks_) {
      shares.push_back(&pieces_[number].stored->entry(std::string(kModulePrefix) + name));
    }
    return shares;
  }

  /// A tied parameter has a map only under its first name. Only ZeRO lists the further names, and
  /// without it their shared storage shows them.
  [[nodiscard]] std::string name_with_map(const std::string& name, Value root,
                                          const AffineMaps& maps) const {
    if (maps.has(name)) return name;
    const Value listed = item_or_none(item_or_none(root, "shared_params"), name);
    if (listed.is(Kind::text)) return std::string(listed.text());
    const StateDict& first = *pieces_[ranks_[0]].stored;
    const auto place_of = [&](const std::string& key) {
      const Entry& entry = first.entry(std::string(kModulePrefix) + key);
      const Chunk& chunk = entry.chunks()[0];
      return std::tuple(chunk.record, entry.shape,
                        chunk.view != kNone ? first.own_view(chunk) : View());
    };
    const auto tied = std::ranges::find_if(names_, [&](const std::string& other) {
      return maps.has(other) && place_of(other) == place_of(name);
    });
    return tied != names_.end() ? *tied : name;
  }

  void add_module(Value root) {
    std::set<std::string_view> buffers;
    if (const Value listed = item_or_none(root, "buffer_names"); listed.is_sequence()) {
      for (const Value name : listed.items()) buffers.insert(name.text());
    }
    std::optional<AffineMaps> maps;
    if (ranks_.size() > 1) maps.emplace(root);
    for (const std::string& name : names_) {
      const std::vector<const Entry*> shares = shares_of(name);
      JoinedEntry joined{.path = {"model", name}, .shape = shares[0]->shape};
      if (buffers.contains(name)) joined.role = EntryRole::buffer;
      const bool is_parameter = shares[0]->is_tensor && !buffers.contains(name);
      if (!is_parameter) joined.agreement = Agreement::none;
      if (maps && is_parameter) {
        maps->place(name_with_map(name, root, *maps), shares, joined);
      } else {
        add_copies(name, shares, joined);
      }
      for (JoinedBlock& block : joined.blocks) block.piece = ranks_[block.piece];
      plan_.entries.push_back(std::move(joined));
    }
  }

  /// A file that was copied over another has the keys of the wrong expert, or of the wrong layer.
  void add_experts() {
    std::set<std::string_view> keys;
    for (size_t number = 0; number < pieces_.size(); ++number) {
      const ModelPiece& piece = pieces_[number];
      const std::vector<int64_t> numbers = match_numbers(kFileOfExpert, name_of(piece.file));
      if (numbers.empty()) continue;
      const std::string own = fmt::format("deepspeed_experts.{}.", numbers[1]);
      for (const Entry& entry : piece.stored->entries()) {
        if (entry.key.find(own) == std::string::npos || !keys.insert(entry.key).second) {
          throw DamagedError({make_finding(Code::record_mismatch,
                                           {.key = entry.key,
                                            .file = piece.file,
                                            .message = "it belongs in another expert's file"})});
        }
        plan_.entries.push_back({{"model", entry.key}, entry.shape, {whole_block(number, entry)}});
      }
    }
  }

  static void add_copies(const std::string& name, std::span<const Entry* const> shares,
                         JoinedEntry& joined) {
    for (size_t rank = 0; rank < shares.size(); ++rank) {
      if (shares[rank]->shape != joined.shape) {
        throw_cannot_run("the files do not say how {} was cut", quote(name));
      }
      joined.blocks.push_back(whole_block(rank, *shares[rank]));
    }
  }

  std::span<const ModelPiece> pieces_;
  std::string folder_;
  std::map<std::string, size_t> numbers_;  ///< The position of each piece, by its file.
  std::vector<size_t> ranks_;              ///< The piece with each rank's module.
  std::vector<std::string> names_;         ///< The keys of the module.
  JoinPlan plan_;
};

class ModuleJoiner final : public Joiner {
 public:
  [[nodiscard]] std::vector<std::string> find_pieces(
      std::span<const std::string> files) const override {
    std::vector<std::string> pieces;
    std::ranges::copy_if(files, std::back_inserter(pieces), [](const std::string& file) {
      return is_file_of_module(file) || is_file_of_expert(file);
    });
    return pieces;
  }

  [[nodiscard]] bool stands_alone(const JoinRequest& request) const override {
    const torch_save::Archive archive = open_piece(request.pieces[0]);
    return is_file_of_module(request.pieces[0].file) && count_tensor_ranks(archive.root()) == 1 &&
           !has_experts(archive.root());
  }

  [[nodiscard]] JoinPlan plan(const JoinRequest& request) const override {
    return ModulePlanner(request.pieces).run();
  }
};

}  // namespace

std::unique_ptr<Joiner> make_joiner() { return std::make_unique<ModuleJoiner>(); }

}  // namespace shardkit::deepspeed
