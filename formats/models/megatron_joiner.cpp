// Megatron's legacy files hold each rank's plain state dict. Its layers and experts are numbered
// from 0 on each rank, and only the family's rules tell how tensor parallelism cut a tensor. The
// joined model has the keys that a distributed checkpoint of the same job would have.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "formats/common/formats.hpp"
#include "formats/hugging_face/own_config.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/megatron.hpp"
#include "formats/models/megatron_ranks.hpp"
#include "formats/models/model_choice.hpp"
#include "formats/models/model_view.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/limits.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

bool asks_for_a_model(const OpenOptions& options) {
  return !options.model.empty() || !options.mapping.empty();
}

/// The tensors that the family's rules give a Megatron job whose layers are not stacked.
std::vector<NamedTensor> tensors_of_job(const JoinRequest& request) {
  if (!asks_for_a_model(request.options) &&
      hugging_face::find_own_config(request.own_files) == nullptr) {
    throw_cannot_run("only the model tells how its tensors were cut; name it with --model");
  }
  const ModelRequest asked{request.options, *request.pieces[0].stored, request.own_files,
                           /*notes=*/nullptr, request.runtime};
  // The view of the joined model chooses again, and reports what there is to say of the choice.
  Accounts unreported(nullptr);
  const hugging_face::BaseModel base = choose_model(asked, unreported).model;
  const std::shared_ptr<const Mapping> mapping = find_mapping(base, request.options.mapping);
  const Framework* framework = mapping ? mapping->framework("megatron") : nullptr;
  if (framework == nullptr || framework->keeps_the_rest) {
    throw_cannot_run(
        "no rules tell how Megatron cuts each tensor of the model_type {}; write them, and pass "
        "them with --mapping",
        quote(model_type_of(base.config)));
  }
  const ModelSettings settings = read_settings(base.config, asked);
  for (const Dialect& dialect : framework->dialects) {
    if (std::ranges::count(dialect.stacked, "layer") > 0) continue;
    Scope scope(*mapping, *framework, dialect, settings);
    return apply_config(*framework, dialect, scope).stored;
  }
  throw_cannot_run("{} has no dialect in which each layer has its own keys",
                   printable(mapping->file));
}

/// A tensor of one rank's model, with its key taken apart.
struct LocalTensor {
  size_t piece = 0;
  const Entry* entry = nullptr;
  /// The virtual stage and the pipeline rank. The model's layers follow each other in this order.
  std::pair<int64_t, int64_t> stage;
  std::optional<int64_t> layer;
  std::optional<int64_t> expert;
  std::string name;  ///< What follows the layer or the expert.
};

/// Takes `start`, a number and a dot from the front of `name`, if it has them.
std::optional<int64_t> take_number_after(std::string_view start, std::string& name) {
  const size_t dot = name.find('.', start.size());
  if (!name.starts_with(start) || dot == std::string::npos) return std::nullopt;
  const std::vector<int64_t> number =
      match_numbers("#", std::string_view(name).substr(start.size(), dot - start.size()));
  if (number.empty() || number[0] >= limits::kRanks) return std::nullopt;
  name.erase(0, dot + 1);
  return number[0];
}

/// Experts are either modules of their own, or numbered weights of one grouped module.
void take_expert(LocalTensor& tensor) {
  constexpr std::string_view kExperts = "mlp.experts.";
  if (!tensor.name.starts_with(kExperts)) return;
  tensor.name.erase(0, kExperts.size());
  tensor.expert = take_number_after("local_experts.", tensor.name);
  if (tensor.expert) return;
  const size_t digits = tensor.name.find_last_not_of("0123456789") + 1;
  const std::optional<int64_t> number = parse_integer(tensor.name.substr(digits));
  if (!tensor.name.starts_with("linear_fc") || number.value_or(limits::kRanks) >= limits::kRanks) {
    throw_cannot_run("nothing tells how the experts lie in {}", quote(tensor.entry->key));
  }
  tensor.expert = number;
  tensor.name.resize(digits);
}

/// Nothing for an entry that is not of the model, or that is only a module's `_extra_state`.
std::optional<LocalTensor> as_local_tensor(const Entry& entry, size_t piece,
                                           int64_t pipeline_rank) {
  LocalTensor tensor{piece, &entry, {0, pipeline_rank}, {}, {}, entry.key};
  constexpr std::string_view kModel = "model.";
  if (const std::optional<int64_t> chunk = take_number_after("model", tensor.name)) {
    tensor.stage.first = *chunk;
  } else if (tensor.name.starts_with(kModel)) {
    tensor.name.erase(0, kModel.size());
  } else {
    return std::nullopt;
  }
  if (tensor.name.find("_extra_state") != std::string::npos) return std::nullopt;
  tensor.layer = take_number_after("decoder.layers.", tensor.name);
  if (tensor.layer) take_expert(tensor);
  return tensor;
}

class LegacyPlanner {
 public:
  LegacyPlanner(const JoinRequest& request, const Json& args)
      : pieces_(request.pieces),
        sizes_(args),
        ranks_(ranks_of_pieces(pieces_, sizes_)),
        of_job_(tensors_of_job(request)) {
    for (const NamedTensor& tensor : of_job_) {
      for (const std::string& name : tensor.names) rules_.emplace(name, &tensor);
    }
    has_own_head_ =
        args.value("untie_embeddings_and_output_weights", Json()) == true || rules_.contains(kHead);
  }

  JoinPlan run() && {
    list_tensors();
    for (const LocalTensor& tensor : tensors_) plan_.entries.push_back(place(tensor));
    const auto has_rule = [](const JoinedEntry& one) { return one.agreement != Agreement::none; };
    if (std::ranges::none_of(plan_.entries, has_rule)) {
      throw_cannot_run("no rule of the model's family names any of their tensors");
    }
    for (const char* key : {"args", "checkpoint_version"}) {
      const Entry* entry = pieces_[0].stored->find(key);
      if (entry == nullptr) continue;
      plan_.entries.push_back({{key}, entry->shape, {whole_block(0, *entry)}, Agreement::none});
    }
    return std::move(plan_);
  }

 private:
  static constexpr const char* kHead = "output_layer.weight";

  void list_tensors() {
    for (size_t piece = 0; piece < pieces_.size(); ++piece) {
      for (const Entry& entry : pieces_[piece].stored->entries()) {
        std::optional<LocalTensor> tensor = as_local_tensor(entry, piece, ranks_[piece].pipeline);
        if (tensor) tensors_.push_back(std::move(*tensor));
      }
    }
    std::map<std::pair<int64_t, int64_t>, int64_t> layer_counts;
    for (const LocalTensor& tensor : tensors_) {
      int64_t& count = layer_counts[tensor.stage];
      count = std::max(count, tensor.layer.value_or(-1) + 1);
      local_experts_ = std::max(local_experts_, tensor.expert.value_or(-1) + 1);
    }
    int64_t layers = 0;
    for (const auto& [stage, count] : layer_counts) {
      first_layers_[stage] = layers;
      layers += count;
    }
  }

  [[nodiscard]] JoinedEntry place(const LocalTensor& tensor) const {
    const ParallelRank& rank = ranks_[tensor.piece];
    // The last stage keeps a copy of a tied embedding as its head.
    std::string name =
        tensor.name == kHead && !has_own_head_ ? "embedding.word_embeddings.weight" : tensor.name;
    std::string module;
    if (tensor.layer) {
      module = fmt::format("decoder.layers.{}.", first_layers_.at(tensor.stage) + *tensor.layer);
    }
    if (!tensor.expert) return place_share(tensor, module + name, rank.tensor, sizes_.tensor);

    module += "mlp.experts.experts.";
    const int64_t expert = rank.expert * local_experts_ + *tensor.expert;
    const bool is_stacked = rules_.contains(module + name);
    if (!is_stacked) name = fmt::format("{}.{}", expert, name);
    JoinedEntry joined = place_share(tensor, module + name, rank.tensor % sizes_.expert_tensor,
                                     sizes_.expert_tensor);
    if (!is_stacked) return joined;
    joined.shape.insert(joined.shape.begin(), local_experts_ * sizes_.expert);
    for (JoinedBlock& block : joined.blocks) block.to.insert(block.to.begin(), expert);
    return joined;
  }

  /// What rank `rank` of `ranks` has of the tensor `name`, or of one expert in it.
  [[nodiscard]] JoinedEntry place_share(const LocalTensor& tensor, const std::string& name,
                                        int64_t rank, int64_t ranks) const {
    const Entry& entry = *tensor.entry;
    JoinedEntry joined{{"model", name}, entry.shape, {whole_block(tensor.piece, entry)}};
    const auto found = rules_.find(name);
    if (found == rules_.end()) {
      // The model has no place for it, so an export leaves it out and says so. Nothing tells how it
      // was cut, so any other output has the ranks' shares in a stack.
      joined.agreement = Agreement::none;
      if (ranks > 1 && entry.is_tensor) {
        joined.shape.insert(joined.shape.begin(), ranks);
        joined.blocks[0].to.insert(joined.blocks[0].to.begin(), rank);
      }
      return joined;
    }
    const NamedTensor& rule = *found->second;
    const Dims whole = Dims(rule.shape).subspan(rule.stacked_dims);
    // A share may have the shape of the whole too: if it is padded, or the config is another
    // model's.
    const bool is_whole = same_dims(entry.shape, whole) && rule.padded_dims.empty() &&
                          (!rule.cut || rule.cut->is_optional);
    if (ranks == 1 || is_whole || entry.shape.size() != whole.size()) return joined;
    if (!rule.cut) {
      if (rule.padded_dims.empty() && volume(whole) / ranks != volume(entry.shape)) return joined;
      throw_cannot_run("each of {} ranks has a share of {}, and its rule has no \"cut\"", ranks,
                       quote(name));
    }
    const size_t dim = rule.cut->dim - rule.stacked_dims;
    const int64_t runs = rule.cut->runs;
    if (runs == 0 || entry.shape[dim] % runs != 0) {
      throw_cannot_run("{} is {}, which is no share of {} equal runs", quote(entry.key),
                       format_shape(entry.shape), runs);
    }
    const int64_t length = entry.shape[dim] / runs;
    joined.shape[dim] *= ranks;
    JoinedBlock block = joined.blocks[0];
    joined.blocks.clear();
    block.from.sizes[dim] = length;
    for (int64_t run = 0; run < (length > 0 ? runs : 1); ++run) {
      block.from.offsets[dim] = run * length;
      block.to[dim] = (run * ranks + rank) * length;
      joined.blocks.push_back(block);
    }
    return joined;
  }

  std::span<const ModelPiece> pieces_;
  ParallelSizes sizes_;
  std::vector<ParallelRank> ranks_;
  std::vector<NamedTensor> of_job_;
  std::unordered_map<std::string, const NamedTensor*> rules_;  ///< By each of their names.
  bool has_own_head_ = false;

  std::vector<LocalTensor> tensors_;
  std::map<std::pair<int64_t, int64_t>, int64_t> first_layers_;  ///< By stage.
  int64_t local_experts_ = 0;
  JoinPlan plan_;
};

class LegacyJoiner final : public Joiner {
 public:
  [[nodiscard]] std::vector<std::string> find_pieces(
      std::span<const std::string> files) const override {
    std::vector<std::string> pieces;
    std::ranges::copy_if(files, std::back_inserter(pieces), [](const std::string& file) {
      return !numbers_of_legacy_file(file).empty();
    });
    return pieces;
  }

  /// Even one rank's experts have other keys than the rules know.
  [[nodiscard]] bool stands_alone(const JoinRequest& request) const override {
    const Json args = args_beside_weights(*request.pieces[0].stored, request.runtime);
    if (args.is_null()) return true;
    const ParallelSizes sizes(args);
    const bool has_experts = args.value("num_experts", Json()).is_number();
    return sizes.tensor * sizes.pipeline * sizes.expert == 1 &&
           !(has_experts && asks_for_a_model(request.options));
  }

  [[nodiscard]] JoinPlan plan(const JoinRequest& request) const override {
    const Json args = args_beside_weights(*request.pieces[0].stored, request.runtime);
    if (args.is_null()) {
      throw_cannot_run("{} has no args, so nothing tells how the job was divided",
                       printable(request.pieces[0].file));
    }
    return LegacyPlanner(request, args).run();
  }
};

}  // namespace

std::unique_ptr<Joiner> make_megatron_joiner() { return std::make_unique<LegacyJoiner>(); }

}  // namespace shardkit::models
