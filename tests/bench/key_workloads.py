"""Checkpoints of very many small keys."""

import io
import json
import pickle

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

SHAPE = (16, 8)


def parameter_names(count):
    return [f"layers.{n // 100}.experts.{n % 100}.weight" for n in range(count)]


def record_of(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def many_keys(path, parameters):
    """17 keys a parameter, as torchtitan saves it with Adam. dcp.save would take minutes."""
    matrix, step = torch.rand(SHAPE), torch.tensor(3.0)
    leaves = [(("model",), (), matrix), (("optimizer", "state"), ("step",), step)]
    leaves += [(("optimizer", "state"), (name,), matrix) for name in ("exp_avg", "exp_avg_sq")]
    leaves += [(("optimizer", "param_groups"), (f"setting_{n}",), n / 7) for n in range(13)]
    records = [record_of(value) for _, _, value in leaves]
    index = md.Metadata({}, {}, {})
    path.mkdir()
    with open(path / "__0_0.distcp", "wb") as data:
        for name in parameter_names(parameters):
            for (before, after, value), record in zip(leaves, records):
                steps = (*before, name, *after)
                key = ".".join(steps)
                entry, item = md.BytesStorageMetadata(), md.MetadataIndex(key)
                if torch.is_tensor(value):
                    chunk = md.ChunkStorageMetadata(torch.Size([0] * value.ndim), value.shape)
                    entry = md.TensorStorageMetadata(
                        md.TensorProperties(value.dtype), value.shape, [chunk]
                    )
                    item = md.MetadataIndex(key, chunk.offsets, 0)
                index.state_dict_metadata[key], index.planner_data[key] = entry, steps
                index.storage_data[item] = _StorageInfo("__0_0.distcp", data.tell(), len(record))
                data.write(record)
    (path / ".metadata").write_bytes(pickle.dumps(index))


def hub(path, files):
    """A Hugging Face folder with 1,000 tiny tensors in each file."""
    path.mkdir()
    tensors, where = [torch.zeros(2, 2) for _ in range(1000)], {}
    for layer in range(files):
        name = f"model-{layer + 1:05}-of-{files:05}.safetensors"
        keyed = {f"model.layers.{layer}.mlp.experts.{n}.weight": t for n, t in enumerate(tensors)}
        save_file(keyed, path / name, {"format": "pt"})
        where |= dict.fromkeys(keyed, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}, indent=2))


def exact_rules(path, files):
    """Such a folder, and a layout with one rule for each of its tensors."""
    hub(path, files)
    keys = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
    rules = [{"match": key, "placements": ["Shard(0)"]} for key in keys]
    (path / "layout.json").write_text(json.dumps({"mesh": {"dp": 2}, "rules": rules}))


def resave(source, out):
    entries = dcp.FileSystemReader(source).read_metadata().state_dict_metadata.items()
    state = {
        key: torch.empty(entry.size) if hasattr(entry, "size") else None for key, entry in entries
    }
    dcp.load(state, checkpoint_id=source, no_dist=True)
    dcp.save(state, checkpoint_id=out, no_dist=True)


def list_shapes(source, out):
    names = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"].values()
    shapes = {}
    for name in set(names):
        with safe_open(source / name, "pt") as file:
            shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}
    return shapes
