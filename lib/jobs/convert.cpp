#include "lib/jobs/convert.hpp"

#include <filesystem>

#include "lib/check/index_check.hpp"
#include "lib/check/replicas.hpp"
#include "lib/copy/engine.hpp"
#include "lib/jobs/convert_options.hpp"
#include "lib/jobs/losses.hpp"
#include "lib/jobs/output.hpp"
#include "lib/jobs/planning.hpp"
#include "lib/layout/flat_params_file.hpp"
#include "lib/read/stored_forms.hpp"
#include "lib/text/format.hpp"
#include "lib/text/keys.hpp"
#include "lib/transform/unflatten.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit {
namespace {

/// Writes one checkpoint, whose index is sound, in one format.
class Conversion {
 public:
  Conversion(const Checkpoint& checkpoint, const Format& format, Output& output,
             const ConvertOptions& options)
      : checkpoint_(checkpoint),
        format_(format),
        writes_(format.traits().writes.value()),
        output_(output),
        options_(options),
        runtime_(output.runtime()) {}

  ConvertReport run() {
    report_.warnings = opening_warnings(checkpoint_);
    const Layout layout = settle_layout();
    warn_of_flat_parameters();
    if (!options_.dry_run) output_.stage(new_warnings_);

    Source source(checkpoint_, runtime_);
    learn_forms(source);
    const SavePlan save_plan = plan_chunks(source, layout);
    const WriteJob job{source, options_, layout, save_plan, new_warnings_};
    const CopyPlan plan = format_.plan_write(job);
    warn_of_planned_losses(job);
    if (writes_.carries_side_files) warn_of_other_weights(job);
    // A target that may not be replaced is refused now, and not only after a long copy.
    output_.require_room_for(plan.files);
    pass_on_warnings();

    describe_plan(layout, plan);
    if (!options_.dry_run) copy_and_commit(source, plan);
    return std::move(report_);
  }

 private:
  Layout settle_layout() {
    // Unless a layout file is given, the other formats do not use the layout's boxes, so warnings
    // about those boxes would mislead.
    const bool uses_boxes =
        writes_.sharding == Sharding::any_layout || !options_.layout.layout_file.empty();
    Findings unused;
    return resolve_layout(checkpoint_, options_.layout, runtime_,
                          uses_boxes ? new_warnings_ : unused);
  }

  /// A format that is written as it was saved keeps them flat on purpose, and judges them itself.
  void warn_of_flat_parameters() {
    if (!options_.repad_file.empty() || writes_.sharding == Sharding::as_saved) return;
    const std::vector<std::string> flat = keys_where(checkpoint_, is_flat);
    if (flat.empty()) return;
    new_warnings_.add(make_finding(
        Code::flat_params,
        {.message =
             fmt::format("these stay flat, without their parameters' names and shapes: {}; {}",
                         summarize_keys(flat), kFlatParamsHint)}));
  }

  SavePlan plan_chunks(const Source& source, const Layout& layout) {
    if (writes_.sharding != Sharding::any_layout) return {};
    return plan_save(checkpoint_, layout, options_.layout, new_warnings_,
                     [&](const Entry& entry) { return source.form_of(entry).is_foreign(); });
  }

  void describe_plan(const Layout& layout, const CopyPlan& plan) {
    report_.format = format_.traits().name;
    if (writes_.sharding != Sharding::whole_tensors) report_.world_size = layout.world_size;
    for (const Entry& entry : checkpoint_.entries()) {
      if (entry.is_tensor) {
        ++report_.tensors;
      } else if (writes_.holds_objects) {
        ++report_.objects;
      }
    }
    for (uint32_t number = 0; number < plan.files.size(); ++number) {
      const OutputFile& file = plan.files[number];
      report_.files.push_back({.name = file.name.empty() ? name_of(output_.shown()) : file.name,
                               .planned_bytes = file.size,
                               .written_last = plan.index_file == number});
    }
  }

  void copy_and_commit(Source& source, const CopyPlan& plan) {
    compare_replicas(source, Severity::error).require_no_errors();
    const CopyOutcome outcome = run_copy_plan(source, plan, output_.root(), output_.shown());
    if (!runtime_.team->leads()) return;

    warn_of_cast_losses(plan, outcome.losses, new_warnings_);
    // An output with CRCs of its own would vouch for data that nothing has checked.
    const bool output_has_crcs = plan.frame != nullptr;
    const std::optional<Finding> unchecked =
        source.no_checksum_warning("so that data was copied unchecked");
    if (unchecked && output_has_crcs) new_warnings_.add(*unchecked);
    pass_on_warnings();

    output_.commit(plan.files);
    report_.written_bytes = outcome.written_bytes;
  }

  void pass_on_warnings() {
    for (const Finding& warning : new_warnings_.listed()) {
      report_.warnings.push_back(warning);
      if (options_.on_warning) options_.on_warning(warning);
    }
    new_warnings_ = {};
  }

  const Checkpoint& checkpoint_;
  const Format& format_;
  WriteTraits writes_;
  Output& output_;
  const ConvertOptions& options_;
  const Runtime& runtime_;
  Findings new_warnings_;
  ConvertReport report_;
};

Checkpoint repad_for_layout(const Checkpoint& source, const ConvertOptions& options,
                            const Runtime& runtime) {
  Findings unused;
  const int world_size = resolve_layout(source, options.layout, runtime, unused).world_size;
  Checkpoint repadded =
      repad(source, parse_flat_params(options.repad_file, read_text_file(options.repad_file)),
            world_size);
  check_index(repadded, runtime).require_no_errors();
  return repadded;
}

ConvertReport check_and_convert(const Checkpoint& source, const std::string& shown,
                                const ConvertOptions& options, const Runtime& runtime) {
  Output output(shown, options.force, runtime);
  const Format& format = choose_target_format(source, options, runtime);
  check_index(source, runtime).require_no_errors();
  if (source.entries().empty()) {
    throw_cannot_run("there is nothing to write: {} has no keys, or none was selected",
                     printable(source.path()));
  }
  output.add_source(source);

  if (options.repad_file.empty()) return Conversion(source, format, output, options).run();
  const Checkpoint repadded = repad_for_layout(source, options, runtime);
  return Conversion(repadded, format, output, options).run();
}

}  // namespace

ConvertReport run_conversion(const Checkpoint& source, const std::string& target,
                             const ConvertOptions& options, const Runtime& runtime) {
  try {
    return check_and_convert(source, target, options, runtime);
  } catch (const DamagedError&) {
    // A source that a job is still writing looks damaged too, and that is the better explanation.
    source.require_unchanged();
    throw;
  } catch (const std::filesystem::filesystem_error& error) {
    throw_cannot_run("cannot look at {}: {}", printable(error.path1().string()),
                     error.code().message());
  }
}

ConvertReport convert(const Checkpoint& source, const std::string& target,
                      const ConvertOptions& options, const Resources& resources) {
  return run_conversion(source, target, options, make_runtime(resources, options.team));
}

ReshardReport reshard(const Checkpoint& source, const std::string& target,
                      const ReshardOptions& options, const Resources& resources) {
  const ConvertReport converted =
      convert(source, target,
              {.layout = options.layout, .zstd_level = options.zstd_level, .force = options.force},
              resources);
  return {converted.written_bytes, converted.warnings};
}

}  // namespace shardkit
