"""PyTorch's own DCP writer and reader, driven for any number of ranks from one process."""

import hashlib
import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


def plan_boxes(tensors, ranks):
    """`ranks` has a list of (key, offsets, sizes) for each rank."""

    def item(key, offsets, sizes):
        chunk = md.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        data = TensorWriteData(chunk, md.TensorProperties(tensors[key].dtype), tensors[key].shape)
        return WriteItem(md.MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)

    plans = [SavePlan([item(*box) for box in boxes]) for boxes in ranks]
    plans, index = create_default_global_save_plan(plans)
    index.planner_data = {key: (key,) for key in tensors}
    return plans, index


def even_boxes(tensors, world, dim):
    ranks = [[] for _ in range(world)]
    for key, tensor in tensors.items():
        along, offsets = min(dim, tensor.ndim - 1), [0] * tensor.ndim
        for boxes, piece in zip(ranks, tensor.chunk(world, along)):
            boxes.append((key, tuple(offsets), piece.shape))
            offsets[along] += piece.shape[along]
    return ranks


def plan(tensors, world, dim):
    return plan_boxes(tensors, even_boxes(tensors, world, dim))


def save(tensors, path, world, dim=0, **options):
    """Writes what `world` ranks would that each hold a torch.chunk of every tensor."""
    return save_boxes(tensors, path, even_boxes(tensors, world, dim), **options)


def save_boxes(tensors, path, ranks, **options):
    def piece(item):
        tensor, chunk = tensors[item.index.fqn], item.tensor_data.chunk
        for along, (offset, size) in enumerate(zip(chunk.offsets, chunk.sizes)):
            tensor = tensor.narrow(along, offset, size)
        return tensor

    plans, index = plan_boxes(tensors, ranks)
    writer, planner = dcp.FileSystemWriter(path, **options), SimpleNamespace(resolve_data=piece)
    writer.prepare_local_plan(plans[0])
    with ThreadPoolExecutor(2) as pool:
        plans = writer.prepare_global_plan(plans)
        writer.finish(index, list(pool.map(lambda p: writer.write_data(p, planner).wait(), plans)))
    return path


def read_index(path):
    return pickle.loads((path / ".metadata").read_bytes())


def load(path):
    """Every tensor, whole."""
    reader = dcp.FileSystemReader(path)
    entries = reader.read_metadata().state_dict_metadata.items()
    tensors = {
        k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries if hasattr(e, "size")
    }
    dcp.load_state_dict(tensors, reader, no_dist=True)
    return tensors


def records(path):
    """Each uncompressed record by its MetadataIndex, with its CRCs checked by zipfile."""
    found = {}
    for index, where in read_index(path).storage_data.items():
        with open(path / where.relative_path, "rb") as file:
            file.seek(where.offset)
            found[index] = file.read(where.length)
        archive = zipfile.ZipFile(io.BytesIO(found[index]))
        copied_without_crcs = index.offset is None and not any(m.CRC for m in archive.infolist())
        assert copied_without_crcs or archive.testzip() is None
    return found


def describe(tensor):
    """As a fixture's expected.json does."""
    values = (
        tensor.int_repr() if tensor.is_quantized else tensor.detach().resolve_conj().resolve_neg()
    )
    storage = values.clone(memory_format=torch.contiguous_format).untyped_storage()
    digest = hashlib.sha256(torch.empty(0, dtype=torch.uint8).set_(storage).numpy()).hexdigest()
    return {"dtype": str(tensor.dtype)[6:], "shape": list(tensor.shape), "sha256": digest}


def assert_holds(tensors, wanted):
    fields = ("dtype", "shape", "sha256")
    found = {key: describe(tensors[key]) for key in wanted}
    assert found == {
        key: {field: facts[field] for field in fields} for key, facts in wanted.items()
    }
