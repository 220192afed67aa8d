"""Writes the --flat-params file of a model that is wrapped in FSDP1. Call it on any one rank."""

import json
from typing import Any


def write_flat_params(model: Any, path: str) -> None:
    units: dict[str, Any] = {}
    for module_name, module in model.named_modules():
        handle = vars(module).get("_handle")
        if handle is None:
            continue
        flat = handle.flat_param
        prefix = f"{module_name}.".lstrip(".").replace("_fsdp_wrapped_module.", "")
        starts = [
            sum(flat._numels_with_padding[:n])
            for n, pad in enumerate(flat._is_padding_mask)
            if not pad
        ]
        units[f"{prefix}_flat_param"] = {
            "use_orig_params": handle._use_orig_params,
            "numel": sum(flat._numels_with_padding),
            "params": [
                {"name": prefix + name, "shape": list(shape), "offset": start}
                for name, shape, start in zip(flat._fqns, flat._shapes, starts)
            ],
            "shared": {
                f"{prefix}{tie.module_name}.{tie.param_name}": f"{prefix}{tie.prim_module_name}.{tie.prim_param_name}"
                for tie in flat._shared_param_infos
            },
        }
    with open(path, "w") as file:
        json.dump({"flat_params": units}, file, indent=1)
