"""Tokens and passwords are shown only by `get`, and reach no export."""

import argparse
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import key_actions, refusal, report, run
from model_cases import write_model
from safetensors import safe_open
from safetensors.torch import save_file

SECRET = "s3cr3t"
WEIGHTS = {"w": torch.ones(2)}


def settings(secret):
    names = ["hf_token", "HF_TOKEN", "push_to_hub_token", "token", "apiKey", "wandb_api_key"]
    names += ["db_password", "AWS_SECRET_ACCESS_KEY", "client_secret"]
    return dict.fromkeys(names, secret) | {
        "wandb": {"key": secret},
        "headers": {"Authorization": f"Bearer {secret}", "X-Api-Key": secret.encode()},
        "api_keys": [secret, secret],
        "args": argparse.Namespace(hub_token=secret),
        "nested": ({"secrets": {"hub": secret}},),
        "pairs": [("hf_token", secret)],
        "argv": ["--hf-token", secret, "--lr", "1"],
        "joined": [f"--api_key={secret}"],
        "command": f"HF_TOKEN={secret} x --password '{secret}'",
        "yaml": f"lr: 1\nhub_token: {secret}\n",
        "json": json.dumps({"api_key": secret}),
        "url": f"redis://me:{secret}@host/0",
        "remote": f"https://{secret}@host/repo",
        "query": f"https://host/x?token={secret}&a=1",
        "api_key_2": secret,
        "long_url": f"redis://me:{secret}{'x' * 500}@host",
    }


def save(path, state):
    if path.suffix == ".pt":
        torch.save(WEIGHTS | state, path)
    else:
        dcp.save(WEIGHTS | state, checkpoint_id=path, no_dist=True)
    return path


def printed(*words, status=0):
    done = run(*words, status=status)
    return done.stdout + done.stderr


@pytest.mark.parametrize("name", ["in", "in.pt"])
def test_inspect_masks_secrets_and_get_shows_them(tmp_path, name):
    source = save(tmp_path / name, {"config": settings(SECRET)})
    for flags in ([], ["-v"], ["--json"], ["--digest", "--json"], ["-v", "--rename", "token=x"]):
        shown = printed("inspect", source, *flags)
        assert SECRET not in shown and "<secret>" in shown, flags
    shown = {one["key"]: one["repr"] for one in report("inspect", source)["objects"]}
    assert shown["config.argv"] == "['--hf-token', <secret>, '--lr', '1']"
    assert shown["config.url"] == "'redis://me:<secret>@host/0'"
    for key in ("hf_token", "args", "url"):
        assert SECRET in printed("get", source, f"config.{key}")


def test_innocent_values_are_shown(tmp_path):
    texts = ["eos_token", "image_token", "tokenizer", "hf_tokenizer", "key", "monitor_key"]
    values = dict.fromkeys([*texts, "author", "secretary", "password_file"], "plain")
    values |= {"pad_token_id": 0, "max_tokens": 5, "token": True, "hub_token": None, "api_key": ""}
    values |= {"url": "s3://bucket/a@b", "argv": ["--eos-token", "x"], "line": "hf_token=None a=1"}
    values |= {"prompt": "Say the next token: now", "template": "{% if token == x %}"}
    shown = report("inspect", save(tmp_path / "in.pt", values))["objects"]
    assert {one["key"]: one["repr"] for one in shown} == {k: repr(v) for k, v in values.items()}


def test_diff_names_the_secrets_that_differ_and_shows_neither(tmp_path):
    a, b = (save(tmp_path / f"{n}.pt", settings(f"{SECRET}{n}")) for n in "ab")
    (tmp_path / "a.json").write_text(run("inspect", a, "--digest", "--json").stdout)
    for side in (a, tmp_path / "a.json"):
        assert SECRET not in printed("diff", side, b, "--values", "-v", status=1)
        document = report("diff", side, b, "--values", status=1)
        assert SECRET not in json.dumps(document)
        assert {one["key"].split(".")[0] for one in document["differences"]} == set(settings(""))


@pytest.mark.parametrize("through", ["itself", "folder", "config"])
def test_an_export_takes_the_secrets_out_of_its_configs(tmp_path, through):
    def config(secret, password):
        labels = {"label2id": {"PASSWORD": "3"}, "pooling": {"token": "[CLS]"}}
        login = {"use_auth_token": secret, "_name_or_path": f"https://me:{password}@hub/m"}
        login |= {"argv": ["--hf-token", secret, "--lr", "1"], "line": f"x --api-key {password} y"}
        labels |= {"template": "{% set token = 'a' %}token: x"}
        return (
            {"model_type": "other", "eos_token": "end", "deep": [{"token": secret}]}
            | labels
            | login
        )

    source, out = write_model(tmp_path / "in", config(SECRET, SECRET), WEIGHTS), tmp_path / "out"
    (source / "tokenizer_config.json").write_text(f'{{"n": NaN,\n "token": "{SECRET}\\""}}')
    (source / "tokenizer_config.json").chmod(0o600)
    (source / "vocab.json").write_text('{"token": "word"}')
    flags = {"folder": ["--model", source], "config": ["--model", source / "config.json"]}
    done = report("convert", source, out, "--to", "hf", *flags.get(through, []))
    assert json.loads((out / "config.json").read_text()) == config(None, "<secret>")
    assert "config.json: use_auth_token" in key_actions(done)
    if through == "config":
        return
    assert done["warnings"] == []
    assert (out / "tokenizer_config.json").read_text() == '{"n": NaN,\n "token": null}'
    assert (out / "tokenizer_config.json").stat().st_mode & 0o777 == 0o600
    assert (out / "vocab.json").read_text() == '{"token": "word"}'
    [line] = [one for one in done["actions"] if one["file"] == "tokenizer_config.json"]
    assert (line["action"], line["reason"]) == ("rewrite", "its secrets are taken out: token")


def test_an_export_takes_the_secrets_out_of_the_metadata(tmp_path):
    source, out = write_model(tmp_path / "in", {}), tmp_path / "out"
    metadata = {"ss_wandb_api_key": SECRET, "args": json.dumps({"hf_token": SECRET}), "a": "b"}
    save_file(WEIGHTS, source / "model.safetensors", metadata)
    done = report("convert", source, out, "--to", "hf")
    with safe_open(next(out.glob("*.safetensors")), "pt") as file:
        assert file.metadata() == {"format": "pt", "args": '{"hf_token": null}', "a": "b"}
    assert key_actions(done).keys() == {"__metadata__.ss_wandb_api_key", "__metadata__.args"}


def test_a_broken_config_is_not_quoted_with_its_secret(tmp_path):
    (tmp_path / "config.json").write_text(f'{{"hub_token": "{SECRET}')
    said = refusal("inspect", save(tmp_path / "in.pt", {}), "--model", tmp_path / "config.json")
    assert "not valid JSON" in said and SECRET not in said
