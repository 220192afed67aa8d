#include "lib/jobs/conversion.hpp"

#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"
#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/copy/engine.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/convert_options.hpp"
#include "lib/jobs/losses.hpp"
#include "lib/jobs/planning.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/transform/unflatten.hpp"

namespace shardkit {

Conversion::Conversion(std::shared_ptr<const StateDict> state_dict, std::string folder,
                       ConvertOptions options, const Runtime& runtime)
    : state_dict_(std::move(state_dict)),
      folder_(std::move(folder)),
      options_(std::move(options)),
      runtime_(runtime),
      format_(choose_target_format(*state_dict_, options_, runtime)),
      writes_(format_.traits().writes.value()) {
  check_index(*state_dict_, runtime_).require_no_errors();
  if (state_dict_->entries().empty()) {
    throw_cannot_run("there is nothing to write: {} has no keys, or none was selected",
                     printable(state_dict_->path()));
  }
  for (const IndexFinding& found : state_dict_->findings()) {
    if (tells_of_missing_values(found.finding)) warnings_.add(found.finding);
  }
  if (!options_.repad_file.empty()) repad_for_layout();

  // Unless a layout file is given, the other formats do not use the layout's boxes, so warnings
  // about those boxes would mislead.
  const bool uses_boxes =
      writes_.sharding == Sharding::any_layout || !options_.layout.layout_file.empty();
  Findings unused;
  layout_ =
      resolve_layout(*state_dict_, options_.layout, runtime_, uses_boxes ? warnings_ : unused);
  warn_of_flat_parameters();
  if (options_.format.empty()) warn_of_changed_format();
}

void Conversion::warn_of_changed_format() {
  const Format* own = registry().find(state_dict_->origin().format);
  if (own == nullptr || own == &format_) return;
  const FormatTraits traits = own->traits();
  warnings_.add(make_finding(
      Code::format_changed,
      {.message = fmt::format(
           "the output is {}, which a program that loads {} cannot load{}", format_.traits().title,
           traits.title,
           traits.is_locked_to_ranks && traits.writes && !state_dict_->has_other_inputs()
               ? "; to resume that job, pass --keep-format"
               : "")}));
}

void Conversion::repad_for_layout() {
  Findings unused;
  const Layout layout = resolve_layout(*state_dict_, options_.layout, runtime_, unused);
  const int world_size = writes_.takes_mesh ? layout.flat_shards() : layout.world_size;
  const std::string& file = options_.repad_file;
  state_dict_ = std::make_shared<StateDict>(
      repad(*state_dict_, parse_flat_params(file, read_text_file(file)), world_size));
  check_index(*state_dict_, runtime_).require_no_errors();
}

/// A format that is written as it was saved keeps flat parameters flat on purpose, and judges them
/// itself.
void Conversion::warn_of_flat_parameters() {
  if (!options_.repad_file.empty() || writes_.sharding == Sharding::as_saved) return;
  const std::vector<std::string> flat = keys_where(*state_dict_, is_flat);
  if (flat.empty()) return;
  warnings_.add(make_finding(
      Code::flat_params,
      {.message = fmt::format("these stay flat, without their parameters' names and shapes: {}; {}",
                              summarize_keys(flat), kFlatParamsHint)}));
}

void Conversion::make_plan() {
  Source& source = source_.emplace(*state_dict_, runtime_);
  learn_forms(source);
  if (writes_.sharding == Sharding::any_layout) {
    save_plan_ = plan_save(*state_dict_, layout_, options_.layout, warnings_,
                           [&](const Entry& entry) { return source.form_of(entry).is_foreign(); });
    layout_.holdings = std::vector<Holding>();
  }
  const WriteJob& job = job_.emplace(WriteJob{source, options_, layout_, save_plan_, warnings_});
  plan_ = format_.plan_write(job);
  save_plan_ = {};
  warn_of_planned_losses(job);
}

void Conversion::describe(ConvertReport& report) const {
  if (report.format.empty()) {
    report.format = format_.traits().name;
    if (writes_.sharding != Sharding::whole_tensors) report.world_size = layout_.world_size;
  }
  for (const Entry& entry : state_dict_->entries()) {
    if (options_.dry_run && !entry.traits().made_from.empty()) {
      report.mapped.push_back({entry.key, entry.traits().made_from});
    }
    if (entry.is_tensor) {
      ++report.tensors;
    } else if (writes_.holds_objects) {
      ++report.objects;
    }
  }
}

int64_t Conversion::copy(Sink& sink) {
  compare_replicas(*source_, Severity::error).require_no_errors();
  const CopyOutcome outcome = run_copy_plan(*source_, plan_, sink, folder_);
  if (!runtime_.team->leads()) return 0;

  warn_of_cast_losses(plan_, outcome.losses, warnings_);
  // An output with CRCs of its own would vouch for data that nothing has checked.
  const bool output_has_crcs = plan_.frame != nullptr;
  const std::optional<Finding> unchecked =
      source_->no_checksum_warning("so that data was copied unchecked");
  if (unchecked && output_has_crcs) warnings_.add(*unchecked);
  return outcome.written_bytes;
}

}  // namespace shardkit
