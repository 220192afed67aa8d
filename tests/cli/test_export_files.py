"""An export brings the files that a model is made of, and no writer follows a stray link."""

import argparse
import hashlib
import json
import shutil

import checkpoints
import pytest
import torch
from harness import allow_loss, codes, digests, losses, report, snapshot
from model_cases import write_model
from safetensors import safe_open
from safetensors.torch import save_file

WEIGHTS = {"w": torch.ones(4)}
OWN = [
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab-src.json", "merges.txt"),
    *("spiece.model", "source.spm", "bpe.codes", "qwen.tiktoken", "preprocessor_config.json"),
    *("chat_template.jinja", "additional_chat_templates/tool.jinja", "quantize_config.json"),
    *("LICENSE", "LICENSE-CODE.txt", "NOTICE", "README.md", "modeling_x.py", "sampler.py"),
    *("1_Pooling/config.json", "qformer_tokenizer/vocab.txt", "scheduler/scheduler_config.json"),
]
FOREIGN = {
    "it holds the job's settings": [
        *("training_args.bin", "args.json", "run_config.yaml", "ds_config.json"),
        *("training_config.json", "zero_to_fp32.py", "train.py"),
    ],
    "it holds the job's data": ["train.jsonl"],
    "it is named as a secret": ["credentials.json", "api_tokens.json"],
    "it is hidden": [".env", ".hydra/config.yaml", ".ssh/README.md"],
    "it is a log of the job": [
        *("wandb/run-1/files/config.json", "runs/a/events.out.tfevents.1.host", "train.log"),
    ],
    "it is training state": ["trainer_state.json", "old/trainer_state.json", "old/config.json"],
    "it is none of the files that a model is made of": [
        *("notes.txt", "config.yaml", "all_results.json", "data/README.md"),
        *("scripts/upload.py", "eval_vocab.txt"),
    ],
}


def write(folder, names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", {"model_type": "other"}, WEIGHTS)


def side_files(folder):
    return {name for name in snapshot(folder) if not name.startswith(("model.s", "model-0"))}


def left_out(document):
    lines = document["actions"]
    return {line["file"]: line["reason"] for line in lines if line["action"] == "leave_out"}


@pytest.mark.parametrize("job", ["convert", "base", "average"])
def test_an_export_brings_the_models_files_and_says_why_the_others_stay(tmp_path, model, job):
    reasons = {name: reason for reason, names in FOREIGN.items() for name in names}
    write(model, [*OWN, *reasons])
    out = tmp_path / "out"
    words = {
        "convert": ["convert", model, out, "--to", "hf"],
        "base": ["convert", model, out, "--to", "hf", "--model", model],
        "average": ["average", model, model, "-o", out],
    }
    done = report(*words[job])
    assert side_files(out) == {"config.json", *OWN}
    assert reasons.items() <= left_out(done).items()
    assert "dropped" not in codes(done["warnings"])


def test_what_the_code_and_the_configs_name_comes_along(tmp_path, model):
    named = ["assets/mel.dat", "layers/norm.py", "table.csv", "voices/a.dat"]
    write(model, [*named, "other.csv", "word.csv", ".env", "args.json"])
    code = "from .layers.norm import f\nopen(join(here, 'assets', 'mel.dat'), '.env', 'args.json')"
    write(model, ["modeling_x.py"], code)
    write(model, ["layers/norm.py"], 'open(f"{here}/table.csv")')
    write(model, ["processor_config.json"], '{"voice": "voices/a.dat", "set": "/far/other.csv"}')
    write(model, ["vocab.json"], '{"word.csv": 0}')
    report("convert", model, tmp_path / "out", "--to", "hf")
    listed = {"config.json", "modeling_x.py", "processor_config.json", "vocab.json"}
    assert side_files(tmp_path / "out") == {*listed, *named}


def test_an_export_follows_only_the_links_that_have_a_models_names(tmp_path, model):
    far = write(tmp_path / "far", ["key", "vocab.txt", "config.json", "deep/config.json"])
    (model / "notes.txt").symlink_to(far / "key")
    (model / "merges.txt").symlink_to(write(far, ["merges-old"]) / "merges-old")
    for name in ("stuff", "data", "tokenizer", "1_Pooling"):
        (model / name).symlink_to(far)
    (model / "modules.json").write_text(json.dumps([{"path": "1_Pooling"}]))
    done = report("convert", model, tmp_path / "out", "--to", "hf")
    linked = {f"{a}/{b}" for a in ("tokenizer", "1_Pooling") for b in ("vocab.txt", "config.json")}
    assert side_files(tmp_path / "out") == {"config.json", "modules.json", "merges.txt", *linked}
    assert "link" in left_out(done)["stuff/config.json"] and "link" in left_out(done)["data"]


def test_a_jobs_script_comes_along_only_if_the_model_loads_it(tmp_path, model):
    write(model, ["upload.py"], 'login(token="made-up-7319")\nopen("notes.csv")')
    write(model, ["run_model.py"], "from . import a, train_utils\ntoken = tokens[0]")
    write(model, ["handler.py"], 'token = "<|image_pad|>"')
    write(model, ["train_utils.py", "train.py", "notes.csv"])
    write(model, ["processor_config.json"], '{"auto_map": "run_model.Model", "set": "train.json"}')
    done = report("convert", model, tmp_path / "out", "--to", "hf")
    code = {"run_model.py", "train_utils.py", "handler.py"}
    assert side_files(tmp_path / "out") == {"config.json", "processor_config.json", *code}
    assert "secret" in left_out(done)["upload.py"]


@pytest.mark.parametrize("with_base", [False, True])
def test_further_modules_come_along_and_other_weights_are_warned_of(tmp_path, model, with_base):
    base = shutil.copytree(model, tmp_path / "base")
    for folder in (base, model):
        for name in ("pooler.pt", "colbert_linear.pt"):
            torch.save(torch.nn.Linear(2, 2).state_dict(), folder / name)
    torch.save(torch.nn.Linear(2, 2).state_dict(), model / "reducer.bin")
    torch.save(WEIGHTS | {"bias": torch.ones(2)}, model / "copy.pt")
    torch.save({"inputs": torch.ones(2)}, model / "batch.pt")
    torch.save({"weight": torch.ones(2), "note": "private"}, model / "mixed.pt")
    out = tmp_path / "out"
    done = report("convert", model, out, "--to", "hf", *(["--model", base] if with_base else []))
    modules = {"pooler.pt", "colbert_linear.pt", "reducer.bin"}
    assert side_files(out) == {"config.json", *modules}
    assert all((out / name).read_bytes() == (model / name).read_bytes() for name in modules)
    [dropped] = done["warnings"]
    assert dropped["code"] == "dropped"
    assert dropped["message"].endswith(": batch.pt, copy.pt, mixed.pt")


def test_a_trained_module_outlives_a_stay_in_dcp(tmp_path, model):
    base = shutil.copytree(model, tmp_path / "base")
    for folder in (base, model):
        torch.save(torch.nn.Linear(2, 2).state_dict(), folder / "pooler.pt")
    done = report("convert", model, tmp_path / "dcp", "--to", "dcp", "--model", base)
    assert done["warnings"] == []
    report("convert", tmp_path / "dcp", tmp_path / "out", "--to", "hf")
    assert (tmp_path / "out/pooler.pt").read_bytes() == (model / "pooler.pt").read_bytes()


def test_a_models_files_outside_the_folder_of_the_weights_are_warned_of(tmp_path):
    step = write(tmp_path / "step", ["model_index.json", "tokenizer/vocab.json", "run_config.json"])
    write_model(step / "unet", {"model_type": "other"}, WEIGHTS)
    [dropped] = report("convert", step, tmp_path / "out", "--to", "hf")["warnings"]
    assert dropped["message"].endswith(": model_index.json, tokenizer/vocab.json")


def test_a_further_module_brings_no_secret(tmp_path, model):
    head, out = {"token.weight": torch.arange(3.0), "b": torch.ones(1).half()}, tmp_path / "out"
    save_file(head, model / "head.safetensors", {"hf_token": "made-up", "a": "b"})
    torch.save(head | {"args": argparse.Namespace(lr=1)}, model / "plain_head.pt")
    torch.save(head | {"args": argparse.Namespace(hub_token="made-up")}, model / "v_head.pt")
    allow_loss("unplaced", "v_head.pt", out, "convert", model, out, "--to", "hf")
    assert side_files(out) == {"config.json", "head.safetensors", "plain_head.pt"}
    with safe_open(out / "head.safetensors", "pt") as file:
        assert file.metadata() == {"a": "b"}
        assert all(torch.equal(file.get_tensor(key), head[key]) for key in head)


@pytest.mark.parametrize("to", ["hf", "dcp"])
@pytest.mark.parametrize("name", ["README.md", "tokenizer.json", "x.py"])
def test_a_link_with_a_models_name_must_lead_to_such_a_file(tmp_path, model, name, to):
    far, out = write(tmp_path / "far", ["id_rsa", "bert-vocab.txt"]), tmp_path / "out"
    (model / name).symlink_to(far / "id_rsa")
    (model / "vocab.txt").symlink_to(far / "bert-vocab.txt")
    allow_loss("outside-link", name, out, "convert", model, out, "--to", to)
    assert (out / "vocab.txt").exists() and not (out / name).exists()


def test_a_snapshot_of_a_download_cache_is_exported_and_resharded_whole(tmp_path, model):
    write(model, [*OWN, "notes.txt", ".gitattributes", "figures/a.png"])
    blobs, view = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/abc"
    blobs.mkdir(parents=True)
    for name in snapshot(model):
        blob = hashlib.sha256((model / name).read_bytes()).hexdigest()
        shutil.copyfile(model / name, blobs / blob)
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).symlink_to("../" * (2 + name.count("/")) + f"blobs/{blob}")
    assert report("convert", view, tmp_path / "hf", "--to", "hf")["warnings"] == []
    assert side_files(tmp_path / "hf") == {"config.json", *OWN}
    report("reshard", view, tmp_path / "dcp", "--world-size", 2)
    assert side_files(model) <= side_files(tmp_path / "dcp")
    assert digests(tmp_path / "dcp") == digests(tmp_path / "hf") == digests(model)


@pytest.fixture
def step(tmp_path):
    checkpoints.save(WEIGHTS, tmp_path / "step/model", 2)
    return tmp_path / "step"


@pytest.mark.parametrize("target", ["far/key", "far"])
@pytest.mark.parametrize("job", [["reshard"], ["convert", "--to", "dcp"]], ids=lambda job: job[0])
def test_an_unknown_link_out_of_a_step_is_a_loss(tmp_path, step, job, target):
    torch.save({"x": torch.ones(2)}, write(tmp_path / "far", ["key", "README.md"]) / "shard.pt")
    (step / "notes").symlink_to(tmp_path / target)
    out = tmp_path / "out"
    allow_loss("outside-link", "notes", out, *job, step, out, "--world-size", 3)
    assert [file.name for file in out.iterdir()] == ["model"]
    assert digests(out) == digests(step)


def test_links_to_logs_and_data_are_lines_of_the_plan_and_are_not_walked(tmp_path, step):
    # Listing a tree of this depth is refused.
    far = write(tmp_path / "far", ["a/" * 20 + "file", "key"])
    for name, target in {"wandb": far, "data": far, ".netrc": far / "key"}.items():
        (step / name).symlink_to(target)
    done = report("reshard", step, tmp_path / "out", "--world-size", 3)
    assert (done["warnings"], left_out(done).keys()) == ([], {"wandb", "data", ".netrc"})
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model"]


def test_links_to_the_jobs_state_and_links_within_the_step_are_followed(tmp_path, step):
    far = write(tmp_path / "far", ["state", "policy/own.txt"])
    for name in ("policy", "data"):
        checkpoints.save({name: torch.ones(4)}, tmp_path / name, 2)
        shutil.copytree(tmp_path / name, far / name, dirs_exist_ok=True)
        (step / name).symlink_to(far / name)
    (step / "train_state.json").symlink_to(far / "state")
    (write(step, ["a.txt"]) / "b.txt").symlink_to("a.txt")
    assert left_out(report("reshard", step, tmp_path / "out", "--world-size", 3)) == {}
    wanted = {"policy/own.txt", "policy/.metadata", "data/.metadata", "train_state.json", "b.txt"}
    assert wanted <= snapshot(tmp_path / "out").keys()


def test_a_link_called_data_is_not_passed_over_if_it_holds_state(tmp_path, step):
    (step / "data").symlink_to(write(tmp_path / "far", ["sampler.json"]))
    assert losses("reshard", step, tmp_path / "out", "--world-size", 3).keys() == {"outside-link"}


def test_a_step_of_links_to_another_is_copied_whole(tmp_path, step):
    write(step, ["position.txt"])
    for name in snapshot(step):
        (tmp_path / "links" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "links" / name).symlink_to(step / name)
    report("reshard", tmp_path / "links", tmp_path / "out", "--world-size", 3)
    assert (tmp_path / "out/position.txt").read_text() == "{}"
