#include "formats/deepspeed/reader.hpp"

namespace shardkit::deepspeed {
namespace {

using pickle::Kind;
using pickle::Value;

std::optional<double> as_number(Value value) {
  if (value.is(Kind::integer)) return static_cast<double>(value.integer());
  return value.is(Kind::real) ? std::optional(value.real()) : std::nullopt;
}

/// Whether a new job makes the same scaler from its config. A dynamic one has learnt its scale.
bool follows_from_config(Value scaler, Value state, Value ds_config) {
  if (!is_falsy(item_or_none(state, "dynamic_loss_scale"))) return false;
  const Value* scale = pickle::find_attribute(scaler, "cur_scale");
  return scale == nullptr || as_number(*scale) == 1 ||
         as_number(*scale) ==
             as_number(item_or_none(item_or_none(ds_config, "fp16"), "loss_scale"));
}

/// Each attribute gets a key, so that a job needs no class of DeepSpeed's to load it.
void add_loss_scaler(torch_save::Importer& importer, Value scaler, int rank) {
  const Value attributes = scaler.is_object() ? scaler.part(pickle::ObjectPart::state) : scaler;
  if (pickle::mapping_items(attributes) == nullptr) {
    importer.add_keyless("optim.loss_scaler", KeylessKind::state, scaler);
  }
  for_each_item(attributes, [&](Value name, Value value) {
    const NestingPath path{"optim", "loss_scaler", std::string(name.text())};
    if (rank == 0) importer.add_whole(path, value);
    importer.add_keyless(join_path(path), KeylessKind::copy, value);
  });
}

}  // namespace

void add_own_values(torch_save::Importer& importer, Value state, Value ds_config, int rank) {
  if (const Value* scaler = pickle::find_item(state, "loss_scaler")) {
    if (follows_from_config(*scaler, state, ds_config)) {
      importer.add_keyless("optim.loss_scaler", KeylessKind::setting, *scaler);
    } else {
      add_loss_scaler(importer, *scaler, rank);
    }
  }
  // Each step sets `overflow` anew before it is used.
  for (const std::string name : {"dynamic_loss_scale", "overflow", "clip_grad"}) {
    if (const Value* value = pickle::find_item(state, name)) {
      importer.add_keyless("optim." + name, KeylessKind::setting, *value);
    }
  }
}

void add_param_groups(torch_save::Importer& importer, Value groups, int rank) {
  // A group's `params` are the numbers of its flat arrays, which change with the world size.
  pickle::Document& document = importer.archive().document();
  const Value settings = document.make(Kind::list);
  for (const Value& group : groups.sequence()) {
    importer.archive().budget().spend(group.has_node() ? group.items().size() : 1);
    settings.items().push_back(group.is(Kind::dict) ? document.copy(group) : group);
    if (group.is(Kind::dict)) replace_item(settings.items().back(), "params", Value());
  }
  if (rank == 0) {
    importer.add_whole({"optim", "param_groups"}, groups);
    importer.add_keyless("optim.param_groups", KeylessKind::without_layout, settings);
  }
  importer.add_keyless("optim.param_groups", KeylessKind::copy, settings);
}

}  // namespace shardkit::deepspeed
