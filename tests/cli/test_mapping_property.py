"""Random rules on random shapes and shardings equal a model that places one element at a time."""

import itertools
import json
import math
import os
import random
from dataclasses import dataclass

import checkpoints
import numpy
import pytest
import torch
from harness import run
from model_cases import assert_same, weights, write_model
from torch.distributed.checkpoint._extension import ZStandard

SEEDS = range(int(os.environ.get("SHARDKIT_MAPPING_SEEDS", 40)))
AXES = list("abcdefgh")
# Past 256 interleaved pieces a chunk is reshaped as it is read, and no longer cut into views.
LONG = "long"


@dataclass
class Pattern:
    name: str
    key_axes: list
    dims: list  # Each dim is a list of factors, and each factor the list of its terms.
    padded_dim: int | None = None

    def __str__(self):
        dims = [" ".join("+".join(terms) for terms in dim) for dim in self.dims]
        dims = [f"{dim}+_" if n == self.padded_dim else f"({dim})" for n, dim in enumerate(dims)]
        key = ".".join([self.name, *(f"{{{axis}}}" for axis in self.key_axes), "weight"])
        return f"{key} [{' '.join(dims)}]"

    def axes(self):
        return self.key_axes + [axis for dim in self.dims for terms in dim for axis in terms]

    def stacked(self, axes):
        first = [[[axis]] for axis in self.key_axes if axis in axes]
        padded_dim = None if self.padded_dim is None else self.padded_dim + len(first)
        rest = [axis for axis in self.key_axes if axis not in axes]
        return Pattern(self.name, rest, first + self.dims, padded_dim)

    def shape(self, sizes):
        return [math.prod(sum(sizes[axis] for axis in terms) for terms in dim) for dim in self.dims]

    def place(self, index, sizes):
        """The key and the position of the element at which each axis has its `index`."""
        position = []
        for dim in self.dims:
            at = 0
            for terms in dim:
                [chosen] = [axis for axis in terms if axis in index]
                before = sum(sizes[axis] for axis in terms[: terms.index(chosen)])
                at = at * sum(sizes[axis] for axis in terms) + before + index[chosen]
            position.append(at)
        key = ".".join([self.name, *(str(index[axis]) for axis in self.key_axes), "weight"])
        return key, tuple(position)


def random_pattern(seeded, name, factors):
    pattern = Pattern(name, [], [])
    for terms in seeded.sample(factors, len(factors)):
        may_be_in_key = len(terms) == 1 and terms != [LONG] and len(pattern.key_axes) < 2
        if may_be_in_key and seeded.random() < 0.25:
            pattern.key_axes += terms
        elif pattern.dims and seeded.random() < 0.5:
            pattern.dims[-1].append(terms)
        else:
            pattern.dims.append([terms])
    return pattern


def random_rule(seeded, number, is_long):
    """The stored patterns and the model's. One side is a single tensor, which may have a sum."""
    axes = seeded.sample(AXES, len(AXES))
    common = [[axes.pop()] for _ in range(seeded.randint(1, 2 if is_long else 4))]
    common += [[LONG]] * is_long
    terms = axes[: seeded.choice([1, 2] if is_long else [1, 1, 2, 3])]
    names = seeded.sample(["stored", "model"], 2)
    whole = [random_pattern(seeded, f"{names[0]}{number}", [*common, terms])]
    parts = [
        random_pattern(seeded, f"{names[1]}{number}{term}", [*common, [term]]) for term in terms
    ]
    stored, model = (whole, parts) if names[0] == "stored" else (parts, whole)
    for pattern in stored:
        simple = [n for n, dim in enumerate(pattern.dims) if len(dim) == 1]
        if simple and seeded.random() < 0.3:
            pattern.padded_dim = seeded.choice(simple)
    return stored, model


def brute_force(seeded, rules, sizes, stacked):
    """The stored tensors, the same with padding, and the model's."""
    stored, padded, model = {}, {}, {}
    for stored_patterns, model_patterns in rules:
        dtype = seeded.choice(["float32", "float32", "float16", "float64", "int64", "uint8"])
        padded_dims = {}
        for one, other in itertools.product(stored_patterns, model_patterns):
            one = one.stacked(stacked)
            axes = [axis for axis in one.axes() if axis in other.axes()]
            for indexes in numpy.ndindex(*(sizes[axis] for axis in axes)):
                index = dict(zip(axes, indexes))
                value = seeded.randrange(1, 256 if dtype == "uint8" else 2048)
                for pattern, tensors in ((other, model), (one, stored)):
                    key, position = pattern.place(index, sizes)
                    if key not in tensors:
                        tensors[key] = numpy.zeros(pattern.shape(sizes), dtype)
                    tensors[key][position] = value
                padded_dims[key] = one.padded_dim
        for key, dim in padded_dims.items():
            widths = [(0, seeded.randint(0, 3) * (n == dim)) for n in range(stored[key].ndim)]
            padded[key] = (
                numpy.pad(stored[key], widths, constant_values=7) if widths else stored[key]
            )
    return [{key: torch.from_numpy(a) for key, a in one.items()} for one in (stored, padded, model)]


def save_in_random_shards(seeded, tensors, path):
    """Each tensor is cut into a grid of its own, and may lie in memory with its dims in any order."""
    ranks, turned = [[], [], []], {}
    for key, tensor in tensors.items():
        order = list(range(tensor.ndim))
        if seeded.random() < 0.4:
            seeded.shuffle(order)
        turned[key] = tensor.permute(order).contiguous().permute(numpy.argsort(order).tolist())
        edges = [{0, size} for size in tensor.shape]
        for _ in range(seeded.randint(0, 3) if edges else 0):
            dim = seeded.randrange(tensor.ndim)
            edges[dim].add(seeded.randint(0, tensor.shape[dim]))
        for box in itertools.product(*(itertools.pairwise(sorted(one)) for one in edges)):
            offsets, sizes = [start for start, _ in box], [end - start for start, end in box]
            seeded.choice(ranks).append((key, offsets, sizes))
    extensions = [ZStandard()] if seeded.random() < 0.2 else []
    ranks = [boxes for boxes in ranks if boxes]
    return checkpoints.save_boxes(turned, path, ranks, _extensions=extensions, sync_files=False)


def check_both_ways(seeded, rules, sizes, work):
    target = seeded.choice(["torchtitan", "megatron"])
    dialects = [{"name": "flat"}, {"name": "stack", "stacked": seeded.sample(AXES, 4)}]
    dialect = seeded.choice(dialects)
    texts = [{"stored": list(map(str, one)), "hf": list(map(str, other))} for one, other in rules]
    mapping = {
        "version": 1,
        "sizes": {axis: f"config.{axis}" for axis in sizes},
        "frameworks": {target: {"dialects": dialects, "rules": texts}},
    }
    (work / "mapping.json").write_text(json.dumps(mapping))
    print(sizes, dialect, *texts, sep="\n")
    stored, padded, model = brute_force(seeded, rules, sizes, dialect.get("stacked", []))
    base = write_model(work / "base", {"model_type": "random"} | sizes)
    flags = ["--mapping", work / "mapping.json", "--model", base]
    flags += seeded.choice([[], ["--threads", 1], ["--memory", "8MiB"]])

    source = save_in_random_shards(seeded, padded, work / "stored")
    run("convert", source, work / "hf", "--to", "hf", *flags)
    assert_same(weights(work / "hf"), model)

    # From a sharded model, or from the framework's own checkpoint through both directions at once.
    sharded = save_in_random_shards(seeded, model, work / "sharded")
    layout = ["--world-size", seeded.randint(1, 4), "--shard-dim", seeded.choice([0, -1])]
    start, to = seeded.choice([work / "hf", sharded, source]), f"{target}:{dialect['name']}"
    run("convert", start, work / "back", "--to", to, *layout, *flags)
    inner = "release" if target == "megatron" else ""
    assert_same(checkpoints.load(work / "back" / inner), stored)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_rules_place_each_element_as_the_model_does(tmp_path, seed):
    seeded, is_long = random.Random(seed), seed % 4 == 0
    sizes = {axis: seeded.randint(1, 3 if is_long else 4) for axis in AXES}
    sizes[LONG] = seeded.randint(257, 300)
    rules = [random_rule(seeded, n, is_long) for n in range(1 if is_long else seeded.randint(1, 3))]
    check_both_ways(seeded, rules, sizes, tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_thousands_of_interleaved_pieces_in_either_direction(tmp_path, seed):
    def pair(number, stored, model):
        return [Pattern(f"stored{number}", [], stored)], [Pattern(f"model{number}", [], model)]

    in_turns, in_runs = [[[LONG], ["a"]], [["b"]]], [[["b"]], [["a"], [LONG]]]
    rules = [pair(0, in_turns, in_runs), pair(1, in_runs, in_turns)]
    check_both_ways(random.Random(seed), rules, {LONG: 1500, "a": 2, "b": 3}, tmp_path)
