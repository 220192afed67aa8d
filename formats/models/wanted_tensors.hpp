/// The tensors that an export is to have, and the form in which the job has them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "formats/models/correspondence.hpp"
#include "lib/state_dict/state_dict.hpp"

namespace shardkit::models {

/// The two forms of conversion.hpp.
enum class ModelForm : std::uint8_t { in_memory, saved };

class WantedTensors {
 public:
  WantedTensors() = default;
  /// The `hf` side of `loading` is the output's, and its `stored` side is the form in memory.
  WantedTensors(Correspondence loading, ModelForm form_of_job);

  [[nodiscard]] bool empty() const { return loading_.hf.empty(); }
  [[nodiscard]] const Correspondence& loading() const { return loading_; }
  [[nodiscard]] ModelForm form_of_job() const { return form_of_job_; }
  void set_form_of_job(ModelForm form);

  [[nodiscard]] const std::vector<NamedTensor>& in_form(ModelForm form) const {
    return form == ModelForm::in_memory ? loading_.stored : loading_.hf;
  }
  [[nodiscard]] const std::vector<NamedTensor>& in_job() const { return in_form(form_of_job_); }
  /// The end of the link that the job has.
  [[nodiscard]] const NamedTensor& in_job(const Link& link) const {
    return in_job()[form_of_job_ == ModelForm::in_memory ? link.stored : link.hf];
  }
  /// Whether one of in_job() has this name.
  [[nodiscard]] bool has(const std::string& name) const { return names_.contains(name); }

  /// From in_job() to the output's tensors.
  [[nodiscard]] Correspondence from_job() const;

 private:
  Correspondence loading_;
  ModelForm form_of_job_ = ModelForm::in_memory;
  std::set<std::string> names_;
};

}  // namespace shardkit::models
