"""Small checkpoints to flip bits in, each with the way in which its own library loads it."""

import json
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp


@dataclass
class Subject:
    path: Path  # What `validate` is given.
    file: Path  # The file whose bits are flipped.
    load: Callable[[], dict]

    def flip(self, bits):
        """Yields each of `bits` while it is flipped, and leaves the file as it was."""
        sound = self.file.read_bytes()
        for bit in bits:
            flipped = bytearray(sound)
            flipped[bit // 8] ^= 1 << bit % 8
            self.file.write_bytes(flipped)
            yield bit
        self.file.write_bytes(sound)

    def outcome(self):
        """The values that the library loads, in a form that compares, or else its error."""
        try:
            return plain(self.load())
        except (Exception, dcp.CheckpointException) as error:
            return repr(error)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (value.dtype, value.shape, value.tolist()) if torch.is_tensor(value) else value


def state(fill=1):
    """Its keys are nested, so that an index of DCP spells each of them twice."""
    weights = {"weight": torch.arange(8.0).view(4, 2) * fill, "count": torch.tensor(7 * fill)}
    return {"model": weights, "trainer": {"step": 3 * fill}}


def dcp_index(path, protocol=None, **options):
    dcp.save(state(), storage_writer=dcp.FileSystemWriter(path, **options))
    index = path / ".metadata"
    if protocol is not None:
        index.write_bytes(pickle.dumps(pickle.loads(index.read_bytes()), protocol))

    def load():
        loaded = state(fill=0)
        dcp.load(loaded, storage_reader=dcp.FileSystemReader(path))
        return loaded

    return Subject(path, index, load)


def dcp_records(path, **options):
    return Subject(path, path / "__0_0.distcp", dcp_index(path, **options).load)


def torch_file(path, method=None):
    """With a `method`, Python's zipfile packs the file again."""
    file = path / "model.pt"
    torch.save(state(), file)
    if method is not None:
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w", method) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    return Subject(file, file, lambda: torch.load(file))


def safetensors_index(path):
    from safetensors.torch import load_file, save_file
    from transformers.utils.hub import get_checkpoint_shard_files

    names = {f"layers.{n}.w": f"model-0000{n + 1}-of-00002.safetensors" for n in range(2)}
    for key, name in names.items():
        save_file({key: torch.ones(4, 2)}, path / name, {"format": "pt"})
    index = path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 64}, "weight_map": names}, indent=2))

    def load():
        files, _ = get_checkpoint_shard_files(str(path), str(index))
        return {key: t for file in files for key, t in load_file(file).items()}

    return Subject(path, index, load)


def safetensors_shard(path):
    """The index shows a flip in a key. The last 32 bytes are data, which has no checksum."""
    return Subject(path, path / "model-00001-of-00002.safetensors", safetensors_index(path).load)
