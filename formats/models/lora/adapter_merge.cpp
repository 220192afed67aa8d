// The model that an adapter and its base make together.
#include <algorithm>
#include <set>

#include "formats/hugging_face/file_names.hpp"
#include "formats/models/adapter.hpp"
#include "formats/models/architecture.hpp"
#include "formats/models/dequantize.hpp"
#include "formats/models/lora/adapted_base.hpp"
#include "formats/models/lora/adapted_weights.hpp"
#include "formats/models/lora/completeness.hpp"
#include "formats/models/lora/mergeable.hpp"
#include "formats/models/lora/tied_tensors.hpp"
#include "formats/models/value_checks.hpp"
#include "formats/models/vocabulary.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/format/entry_roles.hpp"
#include "lib/numeric/cast.hpp"
#include "lib/transform/computed.hpp"
#include "lib/transform/low_rank_update.hpp"

namespace shardkit::models {
namespace {

class AdapterMerger {
 public:
  AdapterMerger(const StateDict& source, const hugging_face::BaseModel& base,
                const ModelRequest& request, Accounts& accounts)
      : source_(source),
        base_(base),
        request_(request),
        accounts_(accounts),
        state_(read_adapter_state(source, request)),
        architecture_(Architecture::of(base.config)),
        builder_(StateDictBuilder::sharing_storage_of(source)),
        updater_(builder_, request.runtime) {}

  StateDict run() && {
    require_mergeable(state_);
    extras_ = std::make_shared<hugging_face::ModelExtras>();
    builder_.origin().extras = extras_;
    const AdaptedBase base = adopt_base(base_, state_, request_, builder_);
    take_tensors(base);
    modules_ = find_adapted_weights(state_, base, tensors_);
    fill_tied_copies();
    // Each update looks at its neighbours as they were, so none is put in place before all are
    // made.
    TensorsByName merged;
    for (const auto& [name, module] : modules_) merged.emplace(name, merge(name, module));
    require_complete(base);
    require_one_vocabulary();
    widen_the_like_of(merged);
    for (auto& [name, entry] : merged) tensors_.at(name) = std::move(entry);
    settle_ties();

    accounts_.sort_the_rest(source_, used_, request_.runtime);
    builder_.keep_findings_of(only_used(source_, used_));
    builder_.set_empty_containers({});
    std::vector<std::string> names;
    for (const auto& tensor : tensors_) names.push_back(tensor.first);
    std::ranges::sort(names, natural_less);
    for (const std::string& name : names) {
      Entry& entry = tensors_.at(name);
      entry.rename(name, {});
      builder_.add_entry(std::move(entry));
    }
    return std::move(builder_).finish();
  }

 private:
  /// The job's own tensors count before the base's, and its trained copies before both.
  void take_tensors(const AdaptedBase& base) {
    of_base_ = base.tensors;
    tensors_ = state_.holds_model() ? in_place_of_left_out(base) : of_base_;
    for (const PeftTensor& tensor : state_.tensors) {
      used_.insert(tensor.entry);
      if (tensor.key.model_key.empty()) continue;
      const std::string name = base.name_of(tensor.key.model_key);
      (state_.is_saved_whole(tensor) ? saved_ : own_)[name] = tensor.entry;
    }
    for (const auto& [name, entry] : own_) tensors_.insert_or_assign(name, *entry);
    frozen_ = tensors_;
    for (const auto& [name, entry] : saved_) {
      if (own_.contains(name)) leave_out_own(name, "a trained copy takes their place");
      tensors_.insert_or_assign(name, *entry);
    }
  }

  /// A state that holds its model takes from the base only what the key flags leave out of it. A
  /// quantized weight is stored under other names than the base's plain one.
  [[nodiscard]] TensorsByName in_place_of_left_out(const AdaptedBase& base) const {
    TensorsByName taken;
    for (const PeftTensor& tensor : state_.left_out) {
      const std::string& key = tensor.key.model_key;
      auto found = of_base_.find(base.name_of(key));
      if (found == of_base_.end()) {
        found = of_base_.find(base.name_of(std::string(module_of(key)) + ".weight"));
      }
      if (found != of_base_.end()) taken.insert(*found);
    }
    return taken;
  }

  void require_complete(const AdaptedBase& base) const {
    require_as_configured(state_);
    if (state_.holds_model()) require_saved_modules(state_);
    // A whole state shows which modules the job had, and which of them it left as they were.
    AdaptedBase unseen = base;
    if (state_.holds_model()) {
      unseen.tensors.clear();
      for (const std::vector<PeftTensor>* list : {&state_.tensors, &state_.left_out}) {
        for (const auto& [key, entry] : *list) {
          if (key.tensor != LoraTensor::base_layer) continue;
          unseen.tensors.emplace(base.name_of(key.model_key), *entry);
        }
      }
    }
    std::set<std::string> changed;
    for (const auto& module : modules_) changed.insert(module.first);
    for (const auto& copy : saved_) changed.insert(copy.first);
    require_all_trained(state_, unseen, changed, base_.config);
  }

  /// PEFT saves only the table that it adapts, even if the job has added tokens to both.
  void require_one_vocabulary() const {
    const std::optional<int64_t> tokens = vocabulary_size_of(base_.config_of_weights);
    std::string resized;
    std::string stale;
    for (const auto& [name, entry] : tensors_) {
      const auto old = of_base_.find(name);
      if (old == of_base_.end() || entry.shape.size() != 2) continue;
      const Shape& shape = old->second.shape;
      if (shape.size() != 2 || shape[0] != tokens || shape[1] != entry.shape[1]) continue;
      if (entry.shape[0] != tokens) {
        resized = name;
      } else if (!own_.contains(name) && !saved_.contains(name) && is_table(name)) {
        stale = name;
      }
    }
    if (resized.empty() || stale.empty()) return;
    throw_cannot_run(
        "the job has resized {} to {}, and the adapter lacks the {} that goes with it; merge the "
        "job's whole state, or give --model the base as the job resized it",
        quote(resized), count_of(tensors_.at(resized).shape[0], "token"), quote(stale));
  }

  [[nodiscard]] bool is_table(const std::string& name) const {
    return architecture_ && architecture_->vocabulary_rows().contains(name);
  }

  void leave_out_own(const std::string& name, std::string_view reason) {
    if (own_.contains(name)) accounts_.leave_out(*own_.at(name), reason);
  }

  [[nodiscard]] bool is_trained(const std::string& name) const {
    return saved_.contains(name) || modules_.contains(name);
  }

  [[nodiscard]] bool have_same_values(const TensorsByName& tensors, const std::string& one,
                                      const std::string& other) {
    return have_same_bits(builder_.so_far(), tensors.at(one), tensors.at(other), request_.runtime);
  }

  /// Gives each tied copy that the adapter may part from its original a tensor of its own.
  void fill_tied_copies() {
    // Only the base's shapes are sure to be those of the config.
    ties_ = find_ties(base_.config, base_.weights ? of_base_ : tensors_);
    for (const auto& [copy, original] : ties_) {
      const bool is_touched = is_trained(copy) || is_trained(original) || own_.contains(original) ||
                              (own_.contains(copy) && !tensors_.contains(original));
      if (!is_touched) continue;
      // transformers does not tie two tensors that a folder gives other values.
      const bool has_both = of_base_.contains(copy) && of_base_.contains(original);
      if (has_both && !have_same_values(of_base_, copy, original)) continue;
      // Some savers keep a tied weight under the name of its copy, as PEFT does a resized head.
      if (own_.contains(copy) && !own_.contains(original) && frozen_.contains(original) &&
          frozen_.at(original).shape != frozen_.at(copy).shape) {
        frozen_.erase(original);
        if (!saved_.contains(original)) tensors_.erase(original);
      }
      if (frozen_.contains(copy)) frozen_.emplace(original, frozen_.at(copy));
      if (frozen_.contains(original)) tensors_.emplace(original, frozen_.at(original));
      if (!own_.contains(copy) && !saved_.contains(copy)) tensors_.erase(copy);
      if (!is_trained(copy) && (!is_trained(original) || follows_original(copy))) continue;
      if (!tensors_.contains(copy) && frozen_.contains(original)) {
        tensors_.emplace(copy, frozen_.at(original));
      }
      if (tensors_.contains(copy)) parted_.push_back(copy);
    }
  }

  /// Whether PEFT ties the copy, which the checkpoint lacks, to its trained original. It knows an
  /// embedding only by this name.
  [[nodiscard]] bool follows_original(const std::string& copy) const {
    return state_.config.setting("ensure_weight_tying") == true && !own_.contains(copy) &&
           last_name_of(module_of(ties_.at(copy))) == "embed_tokens";
  }

  /// An adapter on only one of two tied layers, or a trained copy of one, leaves the other as it
  /// was. The model is then no longer tied.
  void settle_ties() {
    for (const std::string& copy : parted_) {
      if (have_same_values(tensors_, copy, ties_.at(copy))) {
        leave_out_own(copy, kTiedCopies);
        if (saved_.contains(copy)) accounts_.leave_out(*saved_.at(copy), kTiedCopies);
        tensors_.erase(copy);
        continue;
      }
      auto untied = std::make_shared<hugging_face::BaseModel>(base_);
      untied->config = without_tie(base_.config, ties_, copy);
      extras_->base = std::move(untied);
      accounts_.list_as_added(
          "the adapter has trained it apart from the embedding, so the config no longer ties them",
          {copy});
    }
  }

  [[nodiscard]] const Entry& weights_to_adapt(const std::string& name) const {
    const auto found = tensors_.find(name);
    const bool is_quantized = base_.config_of_weights.contains(hugging_face::kQuantizationConfig);
    if (found == tensors_.end() && !base_.weights) {
      throw_cannot_run(
          "the checkpoint lacks {}, and {} comes without a whole set of weights to take it from; "
          "give --model the folder of the base model",
          quote(name), printable(base_.config_path));
    }
    if (found == tensors_.end()) {
      throw_cannot_run("the adapter is for {}, which the model of {} lacks; {}", quote(name),
                       printable(base_.config_path),
                       is_quantized ? "it is quantized, so give --model the unquantized one"
                                    : "it was most likely trained on another model");
    }
    if (!is_castable(found->second.dtype)) {
      throw_cannot_run("{} is quantized as {}, and no adapter is merged into that; {}", quote(name),
                       dtype_name(found->second.dtype),
                       own_.contains(name)
                           ? "take it from the base with --exclude '*.base_layer.weight*'"
                           : "give --model the unquantized model");
    }
    if (!own_.contains(name)) require_unchanged_base(state_.config);
    return found->second;
  }

  /// PEFT goes by the class of a layer, and saves in fan_in_fan_out only what it found last. So a
  /// square layer follows those beside it whose shapes tell, and only then the config.
  [[nodiscard]] bool is_stored_transposed(const std::string& name,
                                          const AdaptedModule& factors) const {
    if (factors.is_embedding) return true;
    const Shape& shape = tensors_.at(name).shape;
    if (shape.size() != 2) return false;
    if (shape[0] != shape[1]) return shape[0] != factors.b->shape[0];
    const std::string parent = std::string(module_of(module_of(name))) + ".";
    for (auto other = tensors_.lower_bound(parent);
         other != tensors_.end() && other->first.starts_with(parent); ++other) {
      const Shape& sizes = other->second.shape;
      if (sizes.size() != 2 || sizes[0] == sizes[1] || !other->first.ends_with(".weight")) continue;
      const auto bias = tensors_.find(std::string(module_of(other->first)) + ".bias");
      if (bias != tensors_.end()) return bias->second.shape == Shape{sizes[1]};
      const auto adapted = modules_.find(other->first);
      if (adapted != modules_.end() && !adapted->second.factors->is_embedding) {
        return sizes[0] != adapted->second.factors->b->shape[0];
      }
    }
    return state_.config.setting("fan_in_fan_out") == true;
  }

  /// A narrowing by --dtype is left to the writer, which counts the values that it loses.
  [[nodiscard]] DType dtype_of_sum(DType stored) const {
    const DType asked = request_.options.dequantize_to.value_or(stored);
    if (asked == stored) return stored;
    return asked == DType::float64 || stored == DType::float64 ? DType::float64 : DType::float32;
  }

  Entry in_dtype_of_sum(const Entry& entry) {
    const DType dtype = dtype_of_sum(entry.dtype);
    return entry.dtype == dtype ? entry : widened(builder_, entry, dtype);
  }

  Entry with_shape(const Entry& entry, const Shape& shape) {
    return entry.shape == shape ? entry : reshaped(builder_, entry, shape);
  }

  Entry merge(const std::string& name, const AdaptedWeight& adapted) {
    const Entry weights = in_dtype_of_sum(weights_to_adapt(name));
    const AdaptedModule& factors = *adapted.factors;
    for (const Entry* input : {factors.a, factors.b, factors.magnitude}) {
      if (input == nullptr || is_castable(input->dtype)) continue;
      throw_cannot_run("{} cannot be merged: it is {}", quote(input->key), describe_entry(*input));
    }
    LowRankUpdate update{.scale = state_.config.scale_of(adapted.name_in_config)};
    if (adapted.is_transposed) {
      if (factors.magnitude != nullptr) {
        throw_cannot_run("{} is one of target_parameters, which have no DoRA", quote(name));
      }
      update.weights = weights;
      update.a = *factors.a;
      update.b = *factors.b;
      update.is_transposed = *adapted.is_transposed;
      return updater_.updated(update);
    }
    require_rank(adapted.name_in_config, factors, state_.config);
    const int64_t rank = factors.a->shape[0];
    const int64_t inputs = volume(factors.a->shape) / rank;
    const int64_t outputs = factors.b->shape[0];
    update.is_transposed = is_stored_transposed(name, factors);
    // A convolution is a matrix whose rows have the shape of those of A.
    Shape product = factors.a->shape;
    product[0] = outputs;
    if (update.is_transposed) std::ranges::reverse(product);
    if (product != weights.shape || volume(factors.b->shape) != outputs * rank ||
        (factors.magnitude != nullptr && volume(factors.magnitude->shape) != outputs)) {
      throw_cannot_run(
          "{} is {}, and its adapter's factors {} and {} do not fit that; the adapter was most "
          "likely trained on another model, or with added tokens",
          quote(name), format_shape(weights.shape), format_shape(factors.a->shape),
          format_shape(factors.b->shape));
    }
    update.weights = update.is_transposed ? weights : with_shape(weights, {outputs, inputs});
    update.a = with_shape(*factors.a, {rank, inputs});
    update.b = with_shape(*factors.b, {outputs, rank});
    if (factors.magnitude != nullptr) update.lengths = with_shape(*factors.magnitude, {outputs});
    return with_shape(updater_.updated(update), weights.shape);
  }

  /// A mapping may join a merged weight with its neighbours, so they must keep one dtype.
  void widen_the_like_of(const TensorsByName& merged) {
    std::set<std::pair<std::string, DType>> kinds;
    const auto kind_of = [&](const std::string& name) {
      return std::pair(std::string(module_of(module_of(name))), tensors_.at(name).dtype);
    };
    for (const auto& [name, entry] : merged) {
      if (entry.dtype != tensors_.at(name).dtype) kinds.insert(kind_of(name));
    }
    for (auto& [name, entry] : tensors_) {
      if (merged.contains(name) || entry.shape.size() < 2 || !kinds.contains(kind_of(name))) {
        continue;
      }
      entry = in_dtype_of_sum(entry);
    }
  }

  const StateDict& source_;
  const hugging_face::BaseModel& base_;
  const ModelRequest& request_;
  Accounts& accounts_;
  AdapterState state_;
  std::optional<Architecture> architecture_;
  StateDictBuilder builder_;
  LowRankUpdater updater_;
  std::shared_ptr<hugging_face::ModelExtras> extras_;
  std::set<const Entry*> used_;

  // All of these go by the names that the base has for its tensors.
  TensorsByName tensors_;  ///< The model, as far as it is made.
  TensorsByName of_base_;
  TensorsByName frozen_;                          ///< The model without its trained copies.
  std::map<std::string, const Entry*> own_;       ///< The tensors of the base that the job saved.
  std::map<std::string, const Entry*> saved_;     ///< The trained copies of `modules_to_save`.
  std::map<std::string, AdaptedWeight> modules_;  ///< The weights that are adapted.
  TiedNames ties_;
  std::vector<std::string> parted_;  ///< The tied copies that may come to differ.
};

/// A folder that has both a model and an adapter is read as the model.
void report_adapter_beside(const ModelRequest& request, Accounts& accounts) {
  const Origin& origin = request.stored.origin();
  if (request.options.model.empty() || origin.is_single_file) return;
  const std::string name = hugging_face::stem_of(hugging_face::Library::peft) + ".safetensors";
  if (std::ranges::count(origin.index_files, name) > 0 || !origin.folder.open(name)) return;
  accounts.report(make_finding(
      Code::unmerged_adapter,
      {.message = fmt::format("the source is a whole model, and the adapter beside it is not "
                              "merged unless {} is named as the source",
                              printable(origin.folder.path_of(name)))}));
}

}  // namespace

std::optional<StateDict> merge_adapter(const StateDict& selected,
                                       const hugging_face::BaseModel& base,
                                       const ModelRequest& request, Accounts& accounts) {
  if (!has_lora_factors(selected)) {
    const bool may_be_adapter =
        has_peft_prefix(selected) || selected.find("prompt_embeddings") != nullptr;
    const auto config = may_be_adapter ? find_adapter_config(request) : std::nullopt;
    if (config && !config->is_lora()) refuse_other_kind(*config);
    report_adapter_beside(request, accounts);
    return std::nullopt;
  }
  // Some models have LoRA layers of their own, which a job trains as it does any other.
  if (base.weights && has_lora_factors(*base.weights) && !has_peft_prefix(selected)) {
    return std::nullopt;
  }
  const std::optional<StateDict> plain =
      dequantize(selected, base.config, request.options.dequantize_to);
  return AdapterMerger(plain ? *plain : selected, base, request, accounts).run();
}

}  // namespace shardkit::models
