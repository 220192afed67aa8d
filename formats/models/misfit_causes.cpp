#include "formats/models/misfit_causes.hpp"

#include <algorithm>

#include "lib/base/name.hpp"
#include "lib/base/text.hpp"

namespace shardkit::models {

std::string_view cause_of_other_shape(const Shape& stored, const Shape& wanted) {
  if (volume(stored) == 0) {
    return "it is a placeholder, as ZeRO-3 and FSDP leave when they save without gathering, so "
           "export the step's shards";
  }
  if (stored.size() == 1 && wanted.size() > 1) {
    return "it was saved flat, as FSDP1 keeps it, so export the step's shards";
  }
  if (volume(wanted) == 0) return "the base has a placeholder there, so name another with --model";
  const auto [at, other] = std::ranges::mismatch(stored, wanted);
  const bool is_share = stored.size() == wanted.size() && *other % *at == 0 &&
                        std::equal(at + 1, stored.end(), other + 1);
  return is_share
             ? "it may be one rank's share, or --model may name a model of another size"
             : "--model must name the model that the job started from, or the job's own config";
}

std::string cause_of_missing(const Fit& fit, const std::string& config_path) {
  const auto is_in_layer = [](const std::string& name) { return !Name(name).numbers().empty(); };
  if (used_entries(fit).empty()) {
    return "no key has a name of this model, so check --model, or give the keys its names with "
           "--rename or --mapping";
  }
  if (std::ranges::none_of(fit.missing, is_in_layer)) {
    return "if the job's model has another head or none, give --model a config that names its "
           "class "
           "under \"architectures\"" +
           (config_path.empty() ? ""
                                : fmt::format("; if it never had these, --model {} leaves them out",
                                              printable(config_path)));
  }
  if (fit.extra.empty()) {
    return "the job may have saved only some layers, such as one pipeline stage or what it "
           "trained, or --model names a deeper model";
  }
  return "the job's modules have other names, which --rename can mend" +
         (config_path.empty()
              ? ""
              : fmt::format(", and --model {} takes as they are", printable(config_path)));
}

}  // namespace shardkit::models
