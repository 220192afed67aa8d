#include "formats/models/wanted_tensors.hpp"

#include <utility>

namespace shardkit::models {

WantedTensors::WantedTensors(Correspondence loading, ModelForm form_of_job)
    : loading_(std::move(loading)) {
  set_form_of_job(form_of_job);
}

void WantedTensors::set_form_of_job(ModelForm form) {
  form_of_job_ = form;
  names_.clear();
  for (const NamedTensor& tensor : in_job()) names_.insert(tensor.names[0]);
}

Correspondence WantedTensors::from_job() const {
  if (form_of_job_ == ModelForm::in_memory) return loading_;
  Correspondence unchanged;
  unchanged.link_unchanged(loading_.hf);
  return unchanged;
}

}  // namespace shardkit::models
