"""What the libraries that own a checkpoint's files load from them."""

import io
import json
import pickle
import re
import types

import safetensors.torch
import torch
from torch.distributed.checkpoint.metadata import TensorProperties


class StandIn(dict):
    """Takes the place of any class or function, since the frameworks are not installed."""

    def __init__(self, *arguments, **options):
        pass

    def __call__(self, *arguments):
        return StandIn()

    def __hash__(self):
        return id(self)

    def __setstate__(self, state):
        vars(self).update(state if type(state) is dict else {})

    def append(self, item):
        pass


class AllStandIns(pickle.Unpickler):
    def find_class(self, module, name):
        return (lambda *arguments: StandIn) if name == "getattr" else StandIn


class Properties(TensorProperties):
    def __setstate__(self, state):
        """Also takes those of a later PyTorch, which end in the strides."""
        super().__setstate__(state[: len(TensorProperties().__getstate__())])


class FrameworkStandIns(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("megatron.", "olmo_core.")):
            return StandIn
        found = super().find_class(module, name)
        return Properties if found is TensorProperties else found


def torch_load(content):
    """The pickle, and each storage that torch.load reads for it."""
    storages = []

    def keep(storage, device):
        storages.append(torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes())
        return storage

    module = types.SimpleNamespace(__name__="stand-ins", Unpickler=AllStandIns, load=pickle.load)
    torch.load(io.BytesIO(content), keep, pickle_module=module, weights_only=False)
    return torch._C.PyTorchFileReader(io.BytesIO(content)).get_record("data.pkl"), storages


def record_ranges(content):
    """The records of a DCP data file lie end to end, and each ends in a zip's last 22 bytes."""
    ends = [found.start() + 22 for found in re.finditer(b"PK\x05\x06", content)]
    return [slice(start, end) for start, end in zip([0, *ends], ends)]


def dcp_index(content):
    """For each key in turn: its type, and each chunk with the bytes that PyTorch reads for it."""
    index = FrameworkStandIns(io.BytesIO(content)).load()
    stored = {(i.fqn, i.offset): vars(where) for i, where in index.storage_data.items()}
    return {
        key: (
            entry.properties.dtype,
            entry.size,
            [(c, stored[key, c.offsets]) for c in entry.chunks],
        )
        if hasattr(entry, "chunks")
        else stored[key, None]
        for key, entry in index.state_dict_metadata.items()
    }


def load(name, content, sound):
    """The values in a file, or None if its library refuses it. `sound` is what it once held."""
    try:
        if name.endswith(".metadata"):
            return dcp_index(content)
        if name.endswith(".distcp"):
            return [torch_load(content[where]) for where in record_ranges(sound)]
        if name.endswith(".safetensors"):
            return dict(sorted(safetensors.deserialize(content)))
        if name.endswith(".json"):
            return json.loads(content)["weight_map"]
        return torch_load(content)
    except Exception:
        return None
