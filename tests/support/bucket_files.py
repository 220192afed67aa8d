"""Writes a step as Megatron's distributed optimizer saves it by default, with no Megatron.

It serves the sizes and the layers that cannot run on a CPU. Its order for Transformer Engine is
read from that library's source.
"""

import argparse
import io
import json
import math
import pickle
from dataclasses import dataclass, field
from itertools import product

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo

SLOTS = ("param", "exp_avg", "exp_avg_sq")
STEP = 7


@dataclass
class Model:
    hidden: int = 8
    queries_keys_values: int = 16
    ffn: int = 12
    vocabulary: int = 20
    experts: int = 0
    is_tied: bool = False
    has_engine: bool = False
    is_grouped: bool = False


@dataclass
class Job:
    model: Model = field(default_factory=Model)
    stages: tuple = (2,)  # the layers of each, through the virtual stages with PP fastest
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    bucket_size: float = math.inf
    has_common_file: bool = False
    settings: dict = field(default_factory=dict)


@dataclass
class Weight:
    key: str
    shape: tuple
    stacked_at: tuple = ()
    cut_dim: int | None = None
    is_gated: bool = False

    def boxes(self, rank, tp):
        """The offsets and sizes of what a TP rank has, in the order of its memory."""
        offsets = [*self.stacked_at] + [0] * (len(self.shape) - len(self.stacked_at))
        sizes = [1] * len(self.stacked_at) + list(self.shape[len(self.stacked_at) :])
        if self.cut_dim is None:
            return [(tuple(offsets), tuple(sizes))]
        count, found = tp * (1 + self.is_gated), []
        sizes[self.cut_dim] //= count
        for n in range(rank, count, tp):
            offsets[self.cut_dim] = n * sizes[self.cut_dim]
            found.append((tuple(offsets), tuple(sizes)))
        return found


def layer_of(model, layer, layers):
    def weight(name, *shape, expert=None, **cut):
        stack, at = ((layers,), (layer,))
        if expert is not None:
            stack, at = (layers, model.experts), (layer, expert)
        return Weight(f"decoder.layers.{name}", stack + shape, at, **cut)

    def mlp(name, **expert):
        gated = {"cut_dim": -2, "is_gated": True}
        return [
            weight(f"{name}.linear_fc1.weight", 2 * model.ffn, width, **gated, **expert),
            weight(f"{name}.linear_fc2.weight", width, model.ffn, cut_dim=-1, **expert),
        ]

    width = model.hidden
    norm = weight("self_attention.linear_qkv.layer_norm_weight", width)
    output = weight("self_attention.linear_proj.weight", width, width, cut_dim=-1)
    listed = [output, norm] if model.has_engine else [norm, output]
    listed += [
        weight("self_attention.linear_qkv.weight", model.queries_keys_values, width, cut_dim=-2),
        weight("self_attention.q_layernorm.weight", 4),
        weight("self_attention.k_layernorm.weight", 4),
    ]
    if not model.experts:
        return [*listed, weight("mlp.linear_fc1.layer_norm_weight", width), *mlp("mlp")]
    listed += [
        weight("pre_mlp_layernorm.weight", width),
        weight("mlp.router.weight", model.experts, width),
    ]
    experts = [mlp("mlp.experts.experts", expert=n) for n in range(model.experts)]
    is_grouped = model.has_engine and model.is_grouped
    return listed + [one for some in (zip(*experts) if is_grouped else experts) for one in some]


def stages_of(job):
    model, layers, stages = job.model, iter(range(sum(job.stages))), []
    for count in job.stages:
        own = [layer_of(model, next(layers), sum(job.stages)) for _ in range(count)]
        stages.append(sum(own, []))
    shape = (model.vocabulary, model.hidden)
    embedding = Weight("embedding.word_embeddings.weight", shape, cut_dim=0)
    stages[0].insert(0, embedding)
    stages[-1].append(Weight("decoder.final_layernorm.weight", (model.hidden,)))
    if not model.is_tied:
        stages[-1].append(Weight("output_layer.weight", shape, cut_dim=0))
    elif job.pp > 1:
        stages[-1].append(embedding)
    return stages


def random_state(job):
    """What fully_reshardable would hold."""
    state = {}
    for key, shape in {one.key: one.shape for stage in stages_of(job) for one in stage}.items():
        state |= {f"optimizer.state.{slot}.{key}": torch.rand(shape) for slot in SLOTS}
        state[key] = state[f"optimizer.state.param.{key}"].bfloat16()
    return state


def padded(length, multiple):
    return -(-length // multiple) * multiple


def buckets_of(job, weights, tp_rank):
    """Each bucket's length, and the start, weight and boxes of each parameter in it."""
    buckets, members, end = [], [], 0
    for weight in reversed(weights):
        stands_alone = job.model.is_tied and job.pp > 1 and weight.key.startswith("embedding")
        if stands_alone and members:
            buckets.append((padded(end, 64), members))
            members, end = [], 0
        boxes = weight.boxes(tp_rank, job.tp)
        members.append((padded(end, 64), weight, boxes))
        end = padded(end, 64) + sum(math.prod(sizes) for _, sizes in boxes)
        if stands_alone or end >= job.bucket_size:
            buckets.append((end, members))
            members, end = [], 0
    return buckets + [(end, members)] * bool(members)


class StepWriter:
    """Without a state, the records of tensors are holes."""

    def __init__(self, folder, job, state):
        self.folder, self.job, self.state = folder, job, state
        self.index = md.Metadata({}, storage_data={})

    def append(self, rank, place, value=None, hole=0):
        with open(self.folder / f"__{rank}_0.distcp", "ab") as file:
            offset = file.tell()
            if not hole:
                torch.save(value, record := io.BytesIO())
            length = hole or file.write(record.getbuffer())
            file.truncate(offset + length)
        self.index.storage_data[place] = _StorageInfo(f"__{rank}_0.distcp", offset, length)

    def add_object(self, rank, key, value):
        self.index.state_dict_metadata[f"{key}/shard_0_1"] = md.BytesStorageMetadata()
        self.append(rank, md.MetadataIndex(f"{key}/shard_0_1"), [value])

    def add_chunk(self, rank, key, dtype, shape, box, values):
        entry = md.TensorStorageMetadata(md.TensorProperties(dtype), torch.Size(shape), [])
        entry = self.index.state_dict_metadata.setdefault(key, entry)
        place = md.MetadataIndex(key, box[0])
        if place in self.index.storage_data:
            return
        entry.chunks.append(md.ChunkStorageMetadata(*map(torch.Size, box)))
        if self.state:
            self.append(rank, place, values.clone())
        else:
            self.append(rank, place, hole=math.prod(box[1]) * dtype.itemsize + 1500)

    def part(self, key, box):
        window = tuple(slice(offset, offset + size) for offset, size in zip(*box))
        return self.state[key][window] if self.state else None

    def add_bucket(self, name, ranks, length, members):
        share = padded(length, math.lcm(len(ranks), 128)) // len(ranks)
        edges = {length, *range(0, length, share)}
        for start, _, boxes in members:
            edges |= {start, start + sum(math.prod(sizes) for _, sizes in boxes)}
        for slot in SLOTS:
            flat = torch.full((length,), torch.nan, device="cpu" if self.state else "meta")
            for start, weight, boxes in members if self.state else []:
                key = f"optimizer.state.{slot}.{weight.key}"
                values = torch.cat([self.part(key, box).flatten() for box in boxes])
                flat[start : start + len(values)] = values
            for begin, end in zip(sorted(edges), sorted(edges)[1:]):
                box, rank = ((begin,), (end - begin,)), ranks[begin // share]
                self.add_chunk(rank, f"{name}.{slot}", flat.dtype, (length,), box, flat[begin:end])

    def add_holder(self, name, ranks, tp_rank, stages, is_of_experts):
        group = {"wd_mult": 1.0, "lr": 0.01, "is_expert_parallel": is_of_experts, "step": STEP}
        self.add_object(ranks[0], f"{name}.optimizer", {"param_groups": [group]})
        for number, weights in enumerate(filter(None, stages)):
            for turn, weight in enumerate(weights):
                for box in weight.boxes(tp_rank, self.job.tp):
                    rank, values = ranks[turn % len(ranks)], self.part(weight.key, box)
                    self.add_chunk(rank, weight.key, torch.bfloat16, weight.shape, box, values)
            buffer = f"{name}.gbuf_idx_{number}.dtype_param_torch:bfloat16"
            for n, bucket in enumerate(buckets_of(self.job, weights, tp_rank)):
                self.add_bucket(f"{buffer}.bucket_idx_{n}", ranks, *bucket)

    def add_ranks(self):
        job, stages = self.job, stages_of(self.job)

        def owner_of(weight):
            """The EP rank, or None for what is in the first optimizer."""
            is_apart = job.ep > 1 and len(weight.stacked_at) == 2
            return weight.stacked_at[1] * job.ep // job.model.experts if is_apart else None

        owners = [None, *range(job.ep)] if job.ep > 1 else [None]
        for pp, tp, ep in product(range(job.pp), range(job.tp), owners):
            ranks = [tp + job.tp * (dp + job.dp * pp) for dp in range(job.dp)]
            name = f"optimizer.distributed.dp_group_idx_{tp + job.tp * pp}"
            name = "chained_0." * (job.ep > 1) + name
            if ep is not None:
                number, ranks = tp + job.tp * (ep + job.ep * pp), ranks[ep :: job.ep]
                name = f"chained_1.optimizer.distributed.dp_group_idx_{number}"
            own = [[one for one in stage if owner_of(one) == ep] for stage in stages[pp :: job.pp]]
            self.add_holder(name, ranks, tp, own, ep is not None)

    def add_common_state(self):
        job = self.job
        settings = {
            "tensor_model_parallel_size": job.tp,
            "pipeline_model_parallel_size": job.pp,
            "virtual_pipeline_model_parallel_size": len(job.stages) // job.pp,
            "expert_model_parallel_size": job.ep,
            "transformer_impl": "transformer_engine" if job.model.has_engine else "local",
            "moe_grouped_gemm": job.model.is_grouped,
        }
        optimizer = {"param_state_sharding_type": "dp_reshardable"}
        common = {
            "args": argparse.Namespace(**settings | job.settings),
            "iteration": STEP,
            "optimizer": {0: optimizer, 1: dict(optimizer)} if job.ep > 1 else optimizer,
            "content_metadata": {"distrib_optim_sharding_type": "dp_reshardable"},
        }
        if job.has_common_file:
            torch.save(common, self.folder / "common.pt")
        else:
            self.add_object(0, "common_state", common)


def write(folder, job, state):
    folder.mkdir(parents=True)
    writer = StepWriter(folder, job, state)
    writer.add_ranks()
    writer.add_common_state()
    (folder / ".metadata").write_bytes(pickle.dumps(writer.index))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder
