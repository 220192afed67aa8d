"""A model of what DeepSpeed's ZeRO stages 1 to 3 write at any world size. It needs no DeepSpeed."""

import contextlib
import enum
import shutil
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import accumulate
from types import ModuleType

import torch
from checkpoints import describe
from harness import fixture

TAG = "global_step3"
VERSION = "0.20.3"


# These stand in for the classes that DeepSpeed pickles, under its names.
class ZeroStageEnum(int, enum.Enum):
    optimizer_states = 1
    gradients = 2
    weights = 3


@dataclass
class LossScaler:
    cur_scale: float = 1.0
    dynamic: bool = False


@dataclass
class fragment_address:
    numel: int
    start: int


STAND_INS = {
    "deepspeed.runtime.zero.config": ZeroStageEnum,
    "deepspeed.runtime.fp16.loss_scaler": LossScaler,
    "deepspeed.utils.tensor_fragment": fragment_address,
}


@contextlib.contextmanager
def stand_in_modules():
    modules = {name: ModuleType(name) for name in ("deepspeed", *STAND_INS)}
    for name, stand_in in STAND_INS.items():
        stand_in.__module__ = name
        setattr(modules[name], stand_in.__name__, stand_in)
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)


def load(file):
    with stand_in_modules():
        return torch.load(file, weights_only=False)


def save(content, file):
    with stand_in_modules():
        torch.save(content, file)


def load_folder(folder):
    return {file.name: load(file) for file in sorted(folder.glob("*_states.pt"))}


def edit(folder, pattern, change):
    """Calls change() on the content of each matching file, and saves the result."""
    files = list(folder.glob(pattern))
    assert files
    for file in files:
        content = load(file)
        change(content)
        save(content, file)


def flattened(value, path=""):
    """Each leaf's text by its path, so that `==` compares types and bits and shows what differs."""
    if torch.is_tensor(value):
        return {path: describe(value)}
    leaves = {path: type(value).__name__}
    if isinstance(value, OrderedDict):
        leaves[path] = f"OrderedDict of {list(value)}"
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif isinstance(value, LossScaler | fragment_address):
        items = vars(value).items()
    else:
        return {path: repr(value)}
    for key, item in items:
        leaves |= flattened(item, f"{path}/{key!r}")
    return leaves


@dataclass
class Parameter:
    name: str
    master: torch.Tensor
    states: dict
    dtype: torch.dtype = torch.bfloat16  # of the working copy

    def array(self, state):
        """The master weight if `state` is None."""
        return (self.master if state is None else self.states[state]).flatten()


@dataclass
class Training:
    """A job's state, which no world size has shaped."""

    zero: dict  # the config's zero_optimization
    groups: list  # of lists of Parameters
    frozen: dict = field(default_factory=dict)
    buffers: dict = field(default_factory=dict)
    tied: dict = field(default_factory=dict)  # a second name to the first
    client_state: dict = field(default_factory=dict)
    step: object = field(default_factory=lambda: torch.tensor(3.0))
    bf16: bool = True
    bf16_optimizer: bool = False

    def parameters(self):
        return [parameter for group in self.groups for parameter in group]

    def config(self):
        return {
            "train_batch_size": 420,
            "bf16": {"enabled": self.bf16},
            "zero_optimization": self.zero,
        }

    def tensors(self):
        """What shardkit must read, by key."""
        weights = {p.name: p.master for p in self.parameters()} | self.frozen | self.buffers
        weights |= {alias: weights[name] for alias, name in self.tied.items()}
        tensors = {f"model.{name}": weight for name, weight in weights.items()}
        for p in self.parameters():
            tensors |= {f"optim.state.{p.name}.{name}": state for name, state in p.states.items()}
        return tensors


def ceil_div(count, parts):
    return -(-count // parts)


def window(array, start, length, fill):
    """A copy of that many elements from `start`, with `fill` past the end."""
    piece = array[start : start + length]
    return torch.cat([piece, piece.new_full((length - len(piece),), fill)])


def shapes_of(parameters):
    return OrderedDict((p.name, p.master.shape) for p in parameters)


def offsets_of(parameters, gaps):
    ends = accumulate((p.master.numel() + gap for p, gap in zip(parameters, gaps)), initial=0)
    return dict(zip((p.name for p in parameters), ends))


class FlatGroup:
    """A group under stage 1 or 2: its parameters in a row, cut into equal parts."""

    def __init__(self, training, parameters, world, fill):
        options = {} if training.bf16_optimizer else training.zero
        self.parameters = self.stored = parameters
        if options.get("round_robin_gradients"):
            self.stored = [p for first in range(world) for p in parameters[first::world]]
        alignment = 16 // parameters[0].dtype.itemsize if options.get("parameter_alignment") else 1
        self.gaps = [-p.master.numel() % alignment for p in self.stored[:-1]] + [0]
        self.length = sum(p.master.numel() for p in parameters) + sum(self.gaps)
        self.part_length = 2 * ceil_div(self.length, 2 * world)
        self.fill = fill

    def part(self, rank, state=None):
        pieces = [
            window(p.array(state), 0, p.master.numel() + gap, self.fill)
            for p, gap in zip(self.stored, self.gaps)
        ]
        return window(torch.cat(pieces), rank * self.part_length, self.part_length, self.fill)

    def end_padding(self, rank):
        return min(self.part_length, max(0, (rank + 1) * self.part_length - self.length))

    def slices(self, rank):
        """Without gaps DeepSpeed forgets the round robin here, and so records wrong places."""
        offsets = offsets_of(self.stored if any(self.gaps) else self.parameters, self.gaps)
        found = OrderedDict()
        for p in self.parameters:
            start = offsets[p.name] - rank * self.part_length
            first, end = max(start, 0), min(start + p.master.numel(), self.part_length)
            if first < end:
                found[p.name] = fragment_address(numel=end - first, start=first)
        return found


class SubGroup:
    """A sub-group under stage 3: a rank has one piece of each parameter."""

    def __init__(self, parameters, world, fill):
        self.parameters = self.stored = parameters
        self.world = world
        self.fill = fill

    def part(self, rank, state=None):
        return torch.cat(
            [piece_of(p.array(state), rank, self.world, self.fill) for p in self.stored]
        )


def piece_of(array, rank, world, fill):
    length = ceil_div(len(array), world)
    return window(array, rank * length, length, fill)


def split_group(parameters, world, limit):
    """Into stage 3's sub-groups: by dtype, and then by the size of a rank's pieces."""

    def size(some):
        return sum(ceil_div(p.master.numel(), world) for p in some)

    runs = []
    for dtype in sorted({p.dtype for p in parameters}, key=str):
        alike = [p for p in parameters if p.dtype == dtype]
        fits_whole = size(alike) <= limit
        runs.append([])
        for parameter in alike:
            if runs[-1] and size(runs[-1]) >= limit and not fits_whole:
                runs.append([])
            runs[-1].append(parameter)
    return runs


class Layout:
    """The files of a Training at one world size. DeepSpeed's `fill` for padding is zero."""

    def __init__(self, training, world, fill=0):
        self.training, self.world, self.fill = training, world, fill
        self.stage = training.zero["stage"]
        self.flats, self.param_groups = [], []
        for number, group in enumerate(training.groups):
            first = len(self.flats)
            if self.stage == 3:
                runs = split_group(group, world, training.zero.get("sub_group_size", 1e9))
                self.flats += [SubGroup(run, world, fill) for run in runs]
            else:
                self.flats.append(FlatGroup(training, group, world, fill))
            settings = {"lr": 0.5**number, "betas": (0.9, 0.95), "foreach": None}
            self.param_groups.append(settings | {"params": list(range(first, len(self.flats)))})

    def files(self):
        """Each name and content, one at a time."""
        prefix = "bf16_" if self.training.bf16 else ""
        for rank in range(self.world):
            state = self.stage_3_state(rank) if self.stage == 3 else self.stage_1_or_2_state(rank)
            content = {"optimizer_state_dict": state, "ds_config": self.training.config()}
            content["ds_version"] = VERSION
            yield f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", content
            if self.stage == 3:
                yield f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", self.model_states(rank)
        if self.stage != 3:
            yield "mp_rank_00_model_states.pt", self.model_states(0)

    def write(self, run):
        (run / TAG).mkdir(parents=True)
        for name, content in self.files():
            save(content, run / TAG / name)
        (run / "latest").write_text(TAG)
        return run

    def inner_state(self, rank):
        state = {}
        for number, flat in enumerate(self.flats):
            if names := flat.parameters[0].states:
                state[number] = {name: flat.part(rank, name) for name in names}
            if "exp_avg" in names:
                state[number] = {"step": self.training.step} | state[number]
        return {"state": state, "param_groups": self.param_groups}

    def zero_fields(self):
        return {
            "zero_stage": ZeroStageEnum(self.stage),
            "loss_scaler": LossScaler(),
            "dynamic_loss_scale": False,
            "overflow": False,
        }

    def stage_3_state(self, rank):
        return self.zero_fields() | {
            "partition_count": self.world,
            "optimizer_state_dict": self.inner_state(rank),
            "fp32_flat_groups": [flat.part(rank) for flat in self.flats],
        }

    def stage_1_or_2_state(self, rank):
        masters = [flat.part(rank) for flat in self.flats]
        state = {
            "clip_grad": 1.0,
            "base_optimizer_state": self.inner_state(rank),
            "partition_count": [self.world] * len(self.flats),
            "ds_version": VERSION,
            "param_slice_mappings": [flat.slices(rank) for flat in self.flats],
        }
        if self.training.bf16_optimizer:
            totals = [self.world * flat.part_length - flat.length for flat in self.flats]
            paddings = totals if rank == self.world - 1 else [0] * len(totals)
        else:
            paddings = [flat.end_padding(rank) for flat in self.flats]
            masters = [part[: len(part) - padding] for part, padding in zip(masters, paddings)]
            state |= self.zero_fields()
            state["param_alignment_paddings"] = [flat.gaps for flat in self.flats]
        return state | {"single_partition_of_fp32_groups": masters, "group_paddings": paddings}

    def module(self):
        training, weights = self.training, OrderedDict()
        if self.stage == 3:
            dtypes = {p.name: p.dtype for p in training.parameters()}
            dtypes |= {name: weight.dtype for name, weight in training.frozen.items()}
            weights |= {name: torch.empty(0, dtype=dtype) for name, dtype in dtypes.items()}
        else:
            # A group's working weights are views of one storage.
            for group in training.groups:
                flat = torch.cat([p.master.flatten().to(p.dtype) for p in group])
                views = flat.split([p.master.numel() for p in group])
                weights |= {p.name: view.view(p.master.shape) for p, view in zip(group, views)}
            weights |= training.frozen
        weights |= {alias: weights[name] for alias, name in training.tied.items()}
        return weights | training.buffers

    def model_states(self, rank):
        training = self.training
        frozen_shapes = OrderedDict((name, w.shape) for name, w in training.frozen.items())
        fragments = OrderedDict(training.frozen)
        if self.stage == 3:
            for name, weight in training.frozen.items():
                fragments[name] = piece_of(weight.flatten(), rank, self.world, self.fill)
        return {
            "module": self.module(),
            "buffer_names": list(training.buffers),
            "optimizer": None,
            "param_shapes": [shapes_of(flat.stored) for flat in self.flats],
            "frozen_param_shapes": frozen_shapes if self.stage > 1 else None,
            "shared_params": training.tied if rank == 0 else {},
            "frozen_param_fragments": fragments if self.stage > 1 else None,
            "lr_scheduler": {"last_batch_iteration": 2},
            "skipped_steps": 0,
            "global_steps": 3,
            "global_samples": 1260,
            "dp_world_size": self.world,
            "mp_world_size": 1,
            "ds_config": training.config(),
            "ds_version": VERSION,
        } | training.client_state


def assert_same_files(found, wanted):
    """Each maps a file's name to its content."""
    assert sorted(found) == sorted(wanted)
    for name in wanted:
        assert flattened(found[name]) == flattened(wanted[name]), name


def copy_fixture(case, target):
    """Copies a fixture's run folder, and gives the copy's tag folder."""
    return shutil.copytree(fixture(f"zero/{case}"), target) / TAG
