"""What an optimizer's state shows of a step: weights that lost rows, and state that is missing."""

import json

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from forked_ranks import on_ranks
from harness import report, run
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SHAPES = {"embed.weight": (48, 16), "norm.weight": (16,), "head.weight": (48, 16)} | {
    f"layers.{layer}.{name}.weight": shape
    for layer in range(2)
    for name, shape in (("up", (32, 16)), ("down", (16, 32)))
}


def found(step, code, *flags):
    findings = report("validate", step, *flags, status=(0, 1))["findings"]
    return [finding for finding in findings if finding["code"] == code]


def verdicts(step, code="shape-conflict", *flags):
    return [finding["severity"] for finding in found(step, code, *flags)]


def weights(prefix="", change=lambda key, shape: shape):
    return {prefix + key: torch.rand(change(key, shape)) for key, shape in SHAPES.items()}


def moments(prefix="optim.state.", slots=lambda shape: {"exp_avg": shape, "exp_avg_sq": shape}):
    return {
        f"{prefix}{key}.{slot}": torch.rand(sizes)
        for key, shape in SHAPES.items()
        for slot, sizes in slots(shape).items()
    }


def save_shards(tensors, folder, world, dim=0, lost=0):
    """Writes the files of PyTorch's HuggingFaceStorageWriter, but for the last `lost` ranks."""
    folder.mkdir(parents=True)
    for rank, boxes in enumerate(checkpoints.even_boxes(tensors, world, dim)[: world - lost]):
        info = json.dumps({key: {"saved_offsets": offsets} for key, offsets, _ in boxes})
        save_file(
            {key: torch.rand(sizes) for key, _, sizes in boxes},
            folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors",
            {"DCP_SHARDING_INFO": info},
        )


def halved(key, shape):
    return (shape[0] // 2, *shape[1:])


def train_and_save(step):
    model = nn.Sequential(nn.Linear(5, 10), nn.LayerNorm(10), nn.Linear(10, 7))
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, 5)).square().sum().backward()
    optimizer.step()
    of_model, of_optimizer = get_state_dict(model, optimizer)
    writer = dcp.HuggingFaceStorageWriter(str(step / "model"), save_distributed=True)
    dcp.save(of_model, storage_writer=writer)
    dcp.save({"optim": of_optimizer}, checkpoint_id=step / "optim")


def test_latest_passes_over_a_job_that_lost_its_last_shard(tmp_path):
    on_ranks(3, train_and_save, tmp_path / "step-1")
    run("-r", tmp_path / "step-1", tmp_path / "step-2", program="cp")
    assert verdicts(tmp_path / "step-2") == []
    next((tmp_path / "step-2").rglob("shard-00003-*")).unlink()
    (finding,) = found(tmp_path / "step-2", "shape-conflict", "--metadata-only")
    assert finding["severity"] == "error"
    assert finding["file"].startswith("model")
    assert "5 more weights are smaller" in finding["message"]
    assert run("latest", tmp_path).stdout.strip().endswith("step-1")


@pytest.mark.parametrize("world, dim, lost", [(2, 0, 1), (8, 0, 1), (4, 1, 1), (5, 0, 2)])
@pytest.mark.parametrize("of_weights, of_state", [("", "module."), ("app.model.", "")])
def test_lost_shards_show_under_any_cut_and_wrapper(
    tmp_path, world, dim, lost, of_weights, of_state
):
    save_shards(weights(of_weights), tmp_path / "model", world, dim, lost)
    torch.save(moments("state." + of_state), tmp_path / "optimizer.pt")
    assert verdicts(tmp_path) == ["error"]


def test_a_whole_copy_excuses_no_lost_shard(tmp_path):
    save_shards(weights(), tmp_path / "model", 2, lost=1)
    save_shards(weights(), tmp_path / "ema", 2)
    checkpoints.save(moments(), tmp_path / "optim", 2)
    for number in range(12):
        torch.save(weights(), tmp_path / f"teacher_{chr(97 + number)}.pt")
    assert [(f["severity"], f["file"]) for f in found(tmp_path, "shape-conflict")] == [
        ("error", "model")
    ]


def test_one_part_can_contradict_itself(tmp_path):
    checkpoints.save(weights("model.", halved) | moments(), tmp_path / "all", 2)
    assert verdicts(tmp_path / "all") == ["error"]
    odd = weights("model.") | {"model.layers.1.up.weight": torch.rand(11, 16)}
    checkpoints.save(odd | moments(), tmp_path / "one", 2)
    (finding,) = found(tmp_path / "one", "shape-conflict")
    assert (finding["severity"], finding["key"]) == ("warning", "model.layers.1.up.weight")


def test_key_flags_select_among_conflicts_and_make_none(tmp_path):
    checkpoints.save(weights("model.", halved) | moments(), tmp_path, 2)
    assert verdicts(tmp_path, "shape-conflict", "--exclude", "model.*") == []
    assert verdicts(tmp_path, "shape-conflict", "--exclude", "optim.*") == ["error"]
    (finding,) = found(tmp_path, "shape-conflict", "--include", "model.head.*")
    assert finding["key"] == "model.head.weight"
    assert "more weight" not in finding["message"]


OTHER_FORMS = {
    "factored": lambda s: {"row_var": (s[0], 1), "col_var": (1, s[-1])},
    "low rank": lambda s: {"exp_avg": (s[0], 4)},
    "projected up": lambda s: {"exp_avg": (s[0], 24)},
    "projected past every size": lambda s: {"exp_avg": (s[0], 64)},
    "preconditioned": lambda s: {f"factor_{dim}": (size, size) for dim, size in enumerate(s)},
    "flat": lambda s: {"exp_avg": (torch.Size(s).numel() + 8,)},
    "blocked": lambda s: {"codes": (torch.Size(s).numel() // 16, 16), "scale": (64,)},
    "padded to the ranks": lambda s: {"exp_avg": (s[0] + -s[0] % 5, *s[1:])},
    "padded vocabulary": lambda s: {"exp_avg": (56, 16) if s[0] == 48 else s},
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_state_of_another_form_is_no_conflict(tmp_path, form):
    state = moments(slots=OTHER_FORMS[form])
    checkpoints.save(weights("model.") | state, tmp_path / "one", 5)
    save_shards(weights(), tmp_path / "two/model", 5)
    checkpoints.save(state, tmp_path / "two/optim", 5)
    assert verdicts(tmp_path / "one") == verdicts(tmp_path / "two") == []


def test_a_smaller_model_with_the_same_names_is_no_conflict(tmp_path):
    critic = weights(change=lambda key, shape: (1, 16) if "head" in key else shape)
    save_shards(critic, tmp_path / "a/critic", 2)
    checkpoints.save(
        weights("actor.") | weights("draft.", halved) | moments(), tmp_path / "a/rest", 2
    )
    assert verdicts(tmp_path / "a") == []

    for name, change in (("large", lambda key, shape: shape), ("small", halved)):
        tensors = weights(change=change)
        save_shards(tensors, tmp_path / "b" / name / "model", 2)
        state = {f"state.{key}.exp_avg": tensor for key, tensor in tensors.items()}
        checkpoints.save(state, tmp_path / "b" / name / "optim", 2)
    assert verdicts(tmp_path / "b") == []


@pytest.mark.parametrize("name", ["consolidated.0{}.pth", "model_tp{}.pt"])
def test_pieces_beside_a_whole_optimizer_are_no_conflict(tmp_path, name):
    for piece in range(2):
        torch.save(weights(change=halved), tmp_path / name.format(piece))
    checkpoints.save(moments(), tmp_path / "optim", 2)
    assert verdicts(tmp_path) == []


def new_job(make_optimizer, names=("used", "idle"), frozen=()):
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in names})
    for name in frozen:
        model[name].requires_grad_(False)
    return model, make_optimizer(model)


def state_of(job, options=None):
    return dict(zip(("model", "optim"), get_state_dict(*job, options=options)))


def trained(job, *names):
    model, optimizer = job
    sum(model[name](torch.ones(3)).sum() for name in names).backward()
    optimizer.step()
    return job


def adam(model):
    return torch.optim.AdamW(model.parameters())


def groups(model, **of_idle):
    return [
        {"params": model["used"].parameters()},
        {"params": model["idle"].parameters(), **of_idle},
    ]


OPTIMIZERS = {
    "adam": adam,
    "adam in groups": lambda model: torch.optim.Adam(groups(model, lr=0.5)),
    "momentum": lambda model: torch.optim.SGD(groups(model), momentum=0.9),
    "momentum in one group": lambda model: torch.optim.SGD(groups(model, momentum=0), momentum=0.9),
    "plain": lambda model: torch.optim.SGD(model.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("used", [("used",), ("used", "idle")])
def test_state_is_missing_just_where_a_new_job_cannot_load(tmp_path, name, flatten, used):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    dcp.save(state_of(trained(new_job(OPTIMIZERS[name]), *used), options), checkpoint_id=tmp_path)
    try:
        dcp.load(state_of(new_job(OPTIMIZERS[name]), options), checkpoint_id=tmp_path)
    except dcp.CheckpointException as error:
        assert "Missing key in checkpoint state_dict: optim.state.idle" in str(error)
        (finding,) = found(tmp_path, "missing-state", "--quick")
        assert finding["severity"] == "warning"
        assert finding["message"].endswith("optim.state.idle.bias, optim.state.idle.weight")
    else:
        assert found(tmp_path, "missing-state") == []


def test_a_whole_file_lacks_state_only_if_it_names_its_parameters(tmp_path):
    job = trained(new_job(adam), "used")
    torch.save(job[1].state_dict(), tmp_path / "numbered.pt")
    new_job(adam)[1].load_state_dict(torch.load(tmp_path / "numbered.pt"))
    assert verdicts(tmp_path / "numbered.pt", "missing-state") == []

    torch.save(state_of(job), tmp_path / "named.pt")
    saved = torch.load(tmp_path / "named.pt")
    with pytest.raises((RuntimeError, KeyError), match="idle.weight"):
        set_state_dict(
            *new_job(adam), model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )
    assert verdicts(tmp_path / "named.pt", "missing-state") == ["warning"]


@pytest.mark.parametrize(
    "used, frozen", [("lora_A", ["base"]), ("probe", [f"layer{n}" for n in range(9)])]
)
def test_a_frozen_base_is_only_a_note(tmp_path, used, frozen):
    def job():
        return new_job(adam, [used, *frozen], frozen)

    dcp.save(state_of(trained(job(), used)), checkpoint_id=tmp_path)
    dcp.load(state_of(job()), checkpoint_id=tmp_path)
    assert verdicts(tmp_path, "missing-state") == ["note"]


def test_key_flags_make_no_state_missing(tmp_path):
    dcp.save(state_of(trained(new_job(adam), "used", "idle")), checkpoint_id=tmp_path / "whole")
    assert found(tmp_path / "whole", "missing-state", "--exclude", "optim.state.idle.*") == []
    dcp.save(state_of(trained(new_job(adam), "used")), checkpoint_id=tmp_path / "lacking")
    assert found(tmp_path / "lacking", "missing-state", "--exclude", "optim.*") == []


def test_a_damaged_list_of_parameters_is_reported_once(tmp_path):
    dcp.save(state_of(trained(new_job(adam), "used")), checkpoint_id=tmp_path)
    data = tmp_path / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"idle.weight", b"idle.height"))
    for flags in ([], ["--quick"]):
        findings = report("validate", tmp_path, *flags, status=1)["findings"]
        (error,) = (finding for finding in findings if finding["severity"] != "note")
        assert error["key"] == "optim.param_groups.0.params"
        assert "CRC" in error["message"]
