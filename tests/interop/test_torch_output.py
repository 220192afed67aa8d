"""What `--to torch` and DCP keep besides the values of keys, and what they refuse to lose."""

import collections

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import allow_loss, fixture, key_actions, refusal, report, run
from safetensors.torch import load_file
from torch import nn
from torch.ao.quantization.observer import MinMaxObserver
from torch.distributed.checkpoint.state_dict import get_state_dict


def load(path):
    return torch.load(path, weights_only=False)


def through_torch(tmp_path, state, *flags):
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch", *flags)
    return load(tmp_path / "out.pt")


def through_dcp(tmp_path, state, *flags):
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    done = report("convert", tmp_path / "in", tmp_path / "out.pt", "--to", "torch", *flags)
    assert done["warnings"] == []
    run("diff", tmp_path / "in", tmp_path / "out.pt", "--values", *flags)
    return load(tmp_path / "out.pt")


def stepped(model, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), lr=0.1)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_an_optimizer_finds_its_state_after_dcp(tmp_path, kind):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    optimizer = stepped(model, kind)
    found = through_dcp(tmp_path, {"model": model.state_dict(), "all": [optimizer.state_dict()]})
    resumed = kind(model.parameters(), lr=9)
    resumed.load_state_dict(found["all"][0])
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert resumed.param_groups[0]["lr"] == 0.1


def test_a_scheduler_finds_its_milestones_after_dcp(tmp_path):
    def scheduler(milestones):
        optimizer = stepped(nn.Linear(2, 2), torch.optim.SGD)
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones)

    resumed = scheduler([9])
    resumed.load_state_dict(through_dcp(tmp_path, scheduler([1, 1, 2.0]).state_dict()))
    assert sorted(resumed.milestones.elements()) == [1, 1, 2]
    for rate in (1e-3, 1e-4):
        resumed.optimizer.step()
        resumed.step()
        assert resumed.get_last_lr() == pytest.approx([rate])


def test_numbers_that_are_names_stay_text(tmp_path):
    model = nn.ParameterList([torch.ones(2), torch.ones(3)])
    weights, state = get_state_dict(model, stepped(model))
    found = through_dcp(tmp_path, {"model": weights, "optim": state, "log": [{"007": 1}]})
    model.load_state_dict(found["model"])
    assert list(found["optim"]["state"]) == ["0", "1"]


def test_numbers_of_which_nothing_is_known_are_a_loss(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out.pt"
    dcp.save({"seen": {0: 5, 1: 6}, "w": torch.ones(2)}, checkpoint_id=source, no_dist=True)
    allow_loss("text-keys", "seen.{0", out, "convert", source, out, "--to", "torch")
    assert load(out)["seen"] == {"0": 5, "1": 6}


@pytest.mark.parametrize("key", [(1, "a"), None, True, 0.5])
def test_other_keys_that_were_no_text_are_a_loss_too(tmp_path, key):
    source, out = tmp_path / "in", tmp_path / "out.pt"
    dcp.save({"seen": {key: 5}, "w": torch.ones(2)}, checkpoint_id=source, no_dist=True)
    allow_loss("text-keys", f"seen.{key}", out, "convert", source, out, "--to", "torch")
    assert load(out)["seen"] == {str(key): 5}


def observed(name):
    return nn.ModuleDict({name: nn.Sequential(MinMaxObserver(eps=2**-12), nn.ReLU())})


@pytest.mark.parametrize(
    ("flags", "place", "name"),
    [
        ([], "model", "old"),
        (["--exclude", "step"], "model", "old"),
        (["--rename", "old=new"], "model", "new"),
        (["--rename", r"^model\.old=net.new"], None, "new"),
        (["--include", "model.*", "--rename", r"^model\.="], "", "old"),
    ],
)
def test_modules_find_their_versions(tmp_path, flags, place, name):
    found = through_torch(tmp_path, {"model": observed("old").state_dict(), "step": 1}, *flags)
    if place is None:
        place, model = "", nn.ModuleDict({"net": observed(name)})
        del found["step"]
    else:
        model = observed(name)
    state = found[place] if place else found
    assert type(state) is collections.OrderedDict
    assert state._metadata[next(iter(state)).removesuffix(".eps")] == {"version": 3}
    model.load_state_dict(state)
    assert all(buffer == 2**-12 for key, buffer in model.named_buffers() if key.endswith("eps"))


def test_versions_leave_a_wrapper_and_go_with_their_modules(tmp_path):
    inner = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 2))
    state = nn.ModuleDict({"module": inner}).state_dict()
    found = through_torch(tmp_path, state, "--rename", r"^module\.=", "--exclude", "module.2.*")
    assert found._metadata == inner[:2].state_dict()._metadata


def test_the_versions_of_several_files_are_joined(tmp_path):
    (tmp_path / "in").mkdir()
    weight_map = {}
    for number, name in enumerate("ab", 1):
        file, state = f"pytorch_model-0000{number}-of-00002.bin", observed(name).state_dict()
        torch.save(state, tmp_path / "in" / file)
        weight_map |= dict.fromkeys(state, file)
    index = '{"weight_map": ' + str(weight_map).replace("'", '"') + "}"
    (tmp_path / "in/pytorch_model.bin.index.json").write_text(index)
    run("convert", tmp_path / "in", tmp_path / "out.pt", "--to", "torch")
    assert {"a.0", "b.0"} <= load(tmp_path / "out.pt")._metadata.keys()


def test_the_versions_in_rank_files_follow_a_rename(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(2):
        file = tmp_path / f"in/model_world_size_2_rank_{rank}.pt"
        torch.save(observed("old").state_dict(), file)
    run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 3, "--rename", "old=new")
    run("convert", tmp_path / "out", tmp_path / "out.pt", "--to", "torch")
    assert load(tmp_path / "out.pt")["model"]._metadata == observed("new").state_dict()._metadata


class Mirrored(dict):
    """Has each item as an attribute too."""

    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


def test_dicts_keep_their_classes(tmp_path):
    shared = collections.OrderedDict(a=1, b=2)
    state = {
        "counter": collections.Counter([3, 3]),
        "default": collections.defaultdict(list, a=[1]),
        "user": collections.UserDict(a=torch.ones(1)),
        "empty": collections.OrderedDict(),
        "mirrored": Mirrored(a=1, b=torch.ones(2)),
        "first": shared,
        "second": shared,
    }
    flags = ["--exclude", "first.a", "--exclude", "mirrored.b", "--set", "mirrored.a=7"]
    found = through_torch(tmp_path, state, *flags)
    assert {key: type(value) for key, value in found.items()} == {
        key: type(value) for key, value in state.items()
    }
    assert found == state | {"first": {"b": 2}, "mirrored": {"a": 7}}
    assert vars(found["mirrored"]) == {"a": 7}
    assert found["default"]["missing"] == []


def with_attributes():
    state = collections.OrderedDict(t=torch.ones(2), p=nn.Parameter(torch.ones(2)))
    for number, owner in enumerate([state, *state.values()]):
        owner.main = torch.full((3,), float(number))
    return state


def test_a_torch_file_keeps_attributes(tmp_path):
    found = through_torch(tmp_path, with_attributes(), "--dtype", "bfloat16", "--rename", "^t=u")
    assert [owner.main[0] for owner in (found, found["u"], found["p"])] == [0, 1, 2]
    assert (type(found["p"]), found["p"].dtype) == (nn.Parameter, torch.bfloat16)


@pytest.mark.parametrize("target", ["dcp", "safetensors"])
def test_attributes_that_have_no_place_are_a_loss(tmp_path, target):
    source, out = tmp_path / "in.pt", tmp_path / "out"
    torch.save(with_attributes(), source)
    names = "the attributes of __dict__, the attributes of p, the attributes of t"
    allow_loss("keyless", names, out, "convert", source, out, "--to", target)
    found = checkpoints.load(out) if target == "dcp" else load_file(out)
    assert {key: value.tolist() for key, value in found.items()} == {"t": [1, 1], "p": [1, 1]}


def test_attributes_that_are_only_labels_are_no_loss(tmp_path):
    torch.save({"b": nn.Buffer(torch.ones(2))}, tmp_path / "in.pt")
    done = report("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "safetensors")
    assert (done["warnings"], list(key_actions(done))) == ([], ["the attributes of b"])


class Scaled(torch.Tensor):
    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        plain = (arg.inner * arg.scale if isinstance(arg, Scaled) else arg for arg in args)
        return function(*plain, **(kwargs or {}))


def test_an_unknown_wrapper_is_carried_through_dcp_and_back(tmp_path):
    torch.save({"w": Scaled(torch.ones(6), 3.0)}, tmp_path / "in.pt")
    run("reshard", tmp_path / "in.pt", tmp_path / "dcp", "--world-size", 3)
    state = {"w": torch.zeros(6)}
    with torch.serialization.safe_globals([Scaled]):
        dcp.load(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert state["w"].tolist() == [3] * 6
    run("convert", tmp_path / "dcp", tmp_path / "out.pt", "--to", "torch")
    assert (load(tmp_path / "out.pt")["w"] + 0).tolist() == [3] * 6


@pytest.mark.parametrize("flags", [["safetensors"], ["torch", "--dtype", "bfloat16"]])
def test_an_unknown_wrapper_that_cannot_be_carried_is_a_loss(tmp_path, flags):
    source, out = tmp_path / "in.pt", tmp_path / "out"
    torch.save({"w": Scaled(torch.ones(2), 3.0)}, source)
    allow_loss("unwrapped", "Scaled", out, "convert", source, out, "--to", *flags)
    assert (load(out) if flags[0] == "torch" else load_file(out))["w"].tolist() == [1, 1]


def test_a_wrapper_that_a_profile_knows_is_no_loss(tmp_path, monkeypatch):
    profile = tmp_path / "mine.json"
    profile.write_text('{"version": 1, "name": "mine", "words": {"plain_wrapper": ["*.Scaled"]}}')
    monkeypatch.setenv("SHARDKIT_FRAMEWORKS", str(profile))
    torch.save({"w": Scaled(torch.ones(6), 1.0)}, tmp_path / "in.pt")
    done = report("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "dcp", "--world-size", 3)
    assert (done["warnings"], list(key_actions(done, "rewrite"))) == ([], ["w"])
    assert checkpoints.load(tmp_path / "out")["w"].tolist() == [1] * 6


PRIVATE = torch.arange(1000.0, 1600.0).view(20, 30)
VIEWS = (PRIVATE[0, :2], PRIVATE[3:9:2, 4:9].t(), PRIVATE[10, 10].expand(4), PRIVATE[:0])


def leaked(path):
    """The values of PRIVATE that are in the files at `path`, and that no view shows."""
    content = b"".join(file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file())
    shown = {number for view in VIEWS for number in view.flatten().tolist()}
    hidden = [number for number in PRIVATE.flatten() if number.item() not in shown]
    # Four bytes can be in a header by chance, so each value counts with the next.
    pairs = [torch.stack(pair).numpy().tobytes() for pair in zip(hidden, hidden[1:], strict=False)]
    return [pair for pair in pairs if pair in content]


@pytest.mark.parametrize("source", ["in.pt", "dcp"])
@pytest.mark.parametrize("target", ["torch", "dcp"])
def test_an_excluded_tensor_does_not_come_along_in_an_object(tmp_path, source, target):
    state = {"private": PRIVATE, "views": VIEWS, "small": PRIVATE[0, :2]}
    torch.save(state, tmp_path / "in.pt")
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    source, out = tmp_path / source, tmp_path / "out"
    run("convert", source, out, "--to", target, "--exclude", "private")
    assert leaked(source) and not leaked(out)
    found = load(out) if target == "torch" else {"views": None}
    if target == "dcp":
        dcp.load(found, checkpoint_id=out, no_dist=True)
    torch.testing.assert_close(found["views"], VIEWS)
    run("validate", out)
    run("diff", source, out, "--values", "--exclude", "private")


def test_an_excluded_tensor_does_not_come_along_in_an_attribute(tmp_path):
    state = collections.OrderedDict(private=PRIVATE, w=torch.ones(2))
    state["w"].views, state.whole = VIEWS, PRIVATE.clone()
    found = through_torch(tmp_path, state, "--include", "w")
    torch.testing.assert_close(found["w"].views, VIEWS)
    assert not leaked(tmp_path / "out.pt")


def test_rank_files_keep_attributes_and_lose_what_is_excluded(tmp_path):
    weight = nn.Parameter(torch.ones(2))
    weight.main = torch.zeros(2)
    state = {"private": PRIVATE, "views": VIEWS, "w": weight, "s": Scaled(torch.ones(2), 3.0)}
    (tmp_path / "in").mkdir()
    for rank in range(2):
        torch.save(state, tmp_path / f"in/model_world_size_2_rank_{rank}.pt")
    out = tmp_path / "out"
    run("reshard", tmp_path / "in", out, "--world-size", 3, "--exclude", "model.private")
    found = load(out / "model_world_size_3_rank_2.pt")
    torch.testing.assert_close(found["views"], VIEWS)
    assert (found["w"].main.tolist(), found["s"].scale, leaked(out)) == ([0, 0], 3.0, [])


def test_damage_is_not_hidden_by_blanking(tmp_path):
    source = tmp_path / "in.pt"
    torch.save({"private": PRIVATE, "views": VIEWS}, source)
    first = PRIVATE[0, :2].numpy().tobytes()
    source.write_bytes(source.read_bytes().replace(first, bytes(8)))
    flags = ["--to", "torch", "--exclude", "private"]
    assert "error[checksum]" in refusal("convert", source, tmp_path / "out", *flags, status=1)


def test_a_zero_checkpoint_of_lightning_gets_its_state_dict(tmp_path):
    source = fixture("ecosystem/deepspeed-zero2-w3")
    run("convert", source, tmp_path / "plain.pt", "--to", "torch")
    flags = ["--copy", "ds_version=pytorch-lightning_version"]
    flags += ["--rename", "lm_head=_forward_module.lm_head"]
    run("convert", source, tmp_path / "out.ckpt", "--to", "torch", *flags)
    found = load(tmp_path / "out.ckpt")
    assert "model" not in found
    torch.testing.assert_close(found["state_dict"], load(tmp_path / "plain.pt")["model"])
