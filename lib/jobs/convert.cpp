#include "lib/jobs/convert.hpp"

#include "lib/check/index_check.hpp"
#include "lib/format/registry.hpp"
#include "lib/jobs/step_writer.hpp"
#include "lib/jobs/steps/choice.hpp"
#include "lib/jobs/steps/survey.hpp"
#include "shardkit/reshard.hpp"

namespace shardkit {
namespace {

void warn_of_locked_parts(const Step& step, const Part& resharded, Findings& warnings) {
  std::vector<std::string> names;
  for (const Part& part : step.parts) {
    if (&part != &resharded && part.is_locked_to_ranks()) names.push_back(part.label());
  }
  warnings.warn_of_keys(Code::per_rank_state,
                        "without --keep-format, these parts still fit only their old ranks", names);
}

ConvertReport convert_weights(const Step& step, const std::string& target,
                              const ConvertOptions& options, const Runtime& runtime) {
  return explaining_failures(step, [&] {
    return write_part(step, choose_weights_part(step, runtime), {}, target, options, runtime);
  });
}

}  // namespace

ConvertReport write_part(const Step& step, const ChosenPart& chosen, Findings warnings,
                         const std::string& target, const ConvertOptions& options,
                         const Runtime& runtime) {
  StepWriter writer(step, target, options, runtime);
  for (const Finding& warning : opening_warnings(*chosen.state_dict)) warnings.add(warning);
  if (options.format.empty() && !chosen.state_dict->has_other_inputs()) {
    warn_of_locked_parts(step, *chosen.part, warnings);
  }
  writer.warn(warnings);
  std::optional<FrameworkOutput> output =
      registry().models->for_framework(*chosen.state_dict, options.format, options.dtype, runtime);
  if (!output) {
    writer.add(*chosen.part, chosen.state_dict, /*folder=*/"", options);
    return std::move(writer).write();
  }
  ConvertOptions of_checkpoint = options;
  of_checkpoint.format = registry().default_target().traits().name;
  writer.add(*chosen.part, output->state_dict, output->folder, of_checkpoint);
  writer.add_new_files(std::move(output->files));
  ConvertReport report = std::move(writer).write();
  report.format = options.format.substr(0, options.format.find(':'));
  return report;
}

ConvertReport run_conversion(const StateDict& source, const std::string& target,
                             const ConvertOptions& options, const Runtime& runtime) {
  return convert_weights(step_around(source, runtime), target, options, runtime);
}

ConvertReport convert(const StateDict& source, const std::string& target,
                      const ConvertOptions& options, const Resources& resources) {
  return run_conversion(source, target, options, make_runtime(resources, options.team));
}

ConvertReport convert_step(const Step& step, const std::string& target,
                           const ConvertOptions& options, const Resources& resources) {
  return convert_weights(step, target, options, make_runtime(resources, options.team));
}

ReshardReport reshard(const StateDict& source, const std::string& target,
                      const ReshardOptions& options, const Resources& resources) {
  const ConvertReport converted =
      convert(source, target,
              {.layout = options.layout, .zstd_level = options.zstd_level, .force = options.force},
              resources);
  return {converted.written_bytes, converted.warnings};
}

}  // namespace shardkit
