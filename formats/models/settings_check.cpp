#include "formats/models/settings_check.hpp"

#include <set>

#include "formats/models/megatron_settings.hpp"
#include "lib/base/codes.hpp"
#include "lib/base/keys.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {
namespace {

/// The names in the formulas that an export evaluates. A setting among them is applied or compared.
std::set<std::string> names_in_use(const Mapping& mapping, const Framework& framework) {
  std::set<std::string> names;
  const auto add = [&](const std::optional<Expression>& expression) {
    if (expression) names.insert(expression->names().begin(), expression->names().end());
  };
  for (const Formulas* formulas : {&mapping.sizes, &mapping.conditions, &framework.sizes}) {
    for (const auto& [name, formula] : *formulas) add(formula.expression);
  }
  for (const Check& check : framework.checks) {
    add(check.condition);
    add(check.refusal);
    for (const Expression& side : check.equal) add(side);
  }
  for (const Rule& rule : framework.rules) add(rule.condition);
  return names;
}

Finding setting_loss(std::string message) {
  return make_finding(Code::unmapped_setting, {.message = std::move(message)});
}

Finding setting_doubt(std::string message) {
  return make_finding(Code::unverified, {.message = std::move(message)});
}

void add_unmapped_settings(const std::set<std::string>& in_use, const Framework& framework,
                           const Json& args, Scope& scope, std::vector<Finding>& findings) {
  for (const ShapingGroup& group : shaping_settings()) {
    if (!scope.holds("megatron-settings.json", group.condition)) continue;
    for (const std::string& name : group.names) {
      const Json value = args.value(name, Json());
      if (in_use.contains("args." + name) || is_at_default(name, value)) continue;
      const std::string fact = fmt::format("the job's {} is {}", name, show_value(value));
      if (framework.accounts_for_settings || is_lost_under_any_mapping(name)) {
        findings.push_back(setting_loss(
            fmt::format("{}, and the config has no such setting: {}", fact, group.reason)));
      } else {
        findings.push_back(setting_doubt(fmt::format(
            "{}, and {}; the mapping has no check of args.{} that shows the model to do the same",
            fact, group.reason, name)));
      }
    }
  }
}

void add_unknown_settings(const std::set<std::string>& in_use, const Json& args,
                          std::vector<Finding>& findings) {
  std::vector<std::string> unknown;
  for (const auto& item : args.items()) {
    if (is_known_setting(item.key()) || in_use.contains("args." + item.key())) continue;
    unknown.push_back(printable(item.key()));
  }
  if (unknown.empty()) return;
  findings.push_back(make_finding(
      Code::unknown_setting,
      {.message = "the job saved settings that are not known, and so were not judged: " +
                  join(unknown, ", ")}));
}

}  // namespace

std::vector<Finding> judge_settings(const Mapping& mapping, const Framework& framework,
                                    const Dialect& dialect, const ModelSettings& settings) {
  Scope scope(mapping, framework, dialect, settings);
  std::vector<Finding> findings;
  for (const FailedCheck& failed : scope.run_checks()) {
    findings.push_back(
        failed.outcome == Check::Outcome::loss
            ? setting_loss("transformers computes another model, as " + failed.facts)
            : setting_doubt("transformers may give other logits than the job, as " + failed.facts));
  }
  if (!framework.judges_settings) return findings;
  if (settings.args.is_null()) {
    findings.push_back(setting_doubt(
        "the job saved no settings (args, run_config.yaml or transformer_config.json), so nothing "
        "shows that the config is the job's, or that RoPE was not interleaved"));
    return findings;
  }
  if (settings.are_args_partial) {
    findings.push_back(setting_doubt(
        "run_config.yaml lacks num_layers or the sections after \"model\", and may be cut short, "
        "so "
        "it does not show that the config is the job's, or that RoPE was not interleaved"));
  }
  const std::set<std::string> in_use = names_in_use(mapping, framework);
  add_unmapped_settings(in_use, framework, settings.args, scope, findings);
  add_unknown_settings(in_use, settings.args, findings);
  return findings;
}

JobSettings settings_for_job(const Mapping& mapping, const Framework& framework,
                             const Dialect& dialect, const Json& config) {
  if (!framework.accounts_for_settings) return {};
  ModelSettings settings{.config = config, .args = Json::object()};
  Scope scope(mapping, framework, dialect, settings);
  for (const auto& [name, formula] : framework.args) {
    Json value = scope.value_of(formula.where, formula.expression);
    settings.args[name] = std::move(value);
  }
  for (const Check& check : framework.checks) {
    const std::optional<std::string> name = check.compared_setting();
    if (!name || settings.args.contains(*name) || !scope.applies(check)) continue;
    Json value = scope.value_of(check.where, check.equal[1]);
    if (!value.is_null()) settings.args[*name] = std::move(value);
  }
  JobSettings job;
  for (const Check& check : framework.checks) {
    const std::optional<FailedCheck> failed = scope.run_check(check);
    if (!failed) continue;
    const std::string name = printable(framework.name);
    job.findings.push_back(
        failed->outcome == Check::Outcome::warning
            ? setting_doubt(fmt::format("{} may give other logits than transformers, as {}", name,
                                        failed->facts))
            : setting_loss(fmt::format("{} has no settings for all that the config says: {}", name,
                                       failed->facts)));
  }
  job.args = std::move(settings.args);
  return job;
}

}  // namespace shardkit::models
