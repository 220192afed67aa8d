"""--mapping: a user's own rules, and what is said of bad ones."""

import json
import re

import checkpoints
import pytest
import torch
from harness import FIXTURES, ROOT, digests, refusal, report, run
from model_cases import assert_same, config_of, messages, save_megatron_step, weights, write_model

SAMPLE = FIXTURES / "models/mapping-version-1.json"
EXAMPLE = ROOT / "docs/mappings/seed-oss.json"
CONFIG = {"model_type": "sample", "depth": 3, "text": {"width": 6}, "gated_layers": [1]}


def sample_tensors():
    """The stored tensors and the model's, as the sample mapping relates them."""
    table, both = torch.rand(5, 6), torch.rand(3, 6)
    left, right = torch.rand(1, 6), torch.rand(2, 6)
    stored = {"table": table, "head": table, "left": left, "right": right, "load": torch.zeros(6)}
    model = {"embed.weight": table, "joined": torch.cat([left, right]).T}
    stored["blocks.1.both"] = both
    model |= {"layers.1.a": both[:1].T, "layers.1.b": both[1:].flatten()}
    for layer, turn in enumerate(torch.rand(3, 6)):
        stored[f"blocks.{layer}.turn"] = turn
        model[f"layers.{layer}.turn"] = turn[[0, 2, 4, 1, 3, 5]]
    return stored, model


def test_a_file_of_version_1_runs_both_ways(tmp_path):
    stored, model = sample_tensors()
    base = write_model(tmp_path / "base", CONFIG, model)
    run("convert", base, tmp_path / "out", "--to", "torchtitan", "--mapping", SAMPLE)
    assert_same(checkpoints.load(tmp_path / "out"), stored)

    padded = torch.cat([stored["table"], torch.ones(3, 6)])
    in_memory = {key: tensor for key, tensor in model.items() if key != "embed.weight"}
    for name, tensors in {
        "padded": stored | {"table": padded, "head": padded},
        "in-memory": in_memory | {"embed.transposed": model["embed.weight"].T},
    }.items():
        source = checkpoints.save(tensors, tmp_path / name, 2)
        assert digests(source, "--mapping", SAMPLE, "--model", base / "config.json") == digests(
            base
        )


@pytest.mark.parametrize(
    "name, case, doubts",
    [
        ("gpt-oss", "megatron-gpt-oss", ["softmax_type", "glu_linear_offset"]),
        ("deepseek-v3", "megatron-deepseek-v3-te-keys", []),
    ],
)
def test_a_file_of_version_1_may_include_built_in_ones(models, tmp_path, name, case, doubts):
    flags = ["--mapping", FIXTURES / f"models/mapping-version-1-{name}.json"]
    base, out, start = models / case / "hf", tmp_path / "out", tmp_path / "start"
    done = report("convert", models / case / "ckpt", out, "--to", "hf", "--model", base, *flags)
    assert_same(weights(out), weights(base))
    assert re.findall(r"no check of args\.(\w+)", messages(done, "unverified")) == doubts
    assert len(done["warnings"]) == len(doubts)

    run("convert", base, start, "--to", "megatron", *flags)
    assert not (start / "release/run_config.yaml").exists()
    assert digests(start, "--model", base, *flags) == digests(base)


def test_only_a_file_that_vouches_for_the_settings_writes_them(models, tmp_path):
    for vouches in (False, True):
        megatron = {"accounts_for_settings": True} if vouches else {}
        mapping = {"version": 1, "include": "qwen2", "frameworks": {"megatron": megatron}}
        (tmp_path / "mine.json").write_text(json.dumps(mapping))
        flags = ["--to", "megatron", "--mapping", tmp_path / "mine.json", "--force"]
        run("convert", models / "megatron-qwen2/hf", tmp_path / "start", *flags)
        assert (tmp_path / "start/release/run_config.yaml").exists() == vouches


def test_an_included_file_does_not_give_its_defaults_to_the_formulas_of_another(models, tmp_path):
    case = models / "megatron-qwen3"
    config = config_of(case / "hf")
    del config["rms_norm_eps"]
    checks = [{"refuse": "config.rms_norm_eps != None"}]
    mapping = {"version": 1, "include": "qwen3", "frameworks": {"megatron": {"checks": checks}}}
    (tmp_path / "mine.json").write_text(json.dumps(mapping))
    base = write_model(tmp_path / "base", config)
    run("inspect", case / "ckpt", "--model", base, "--mapping", tmp_path / "mine.json")


def test_a_new_name_in_a_built_in_file_starts_with_an_underscore():
    """Any other could be one that a user's file has for something else."""
    public = """both expert ffn gate group half has_quick_geglu head heads hidden is_sparse is_tied k
        kv_head kv_rank latent layer moe pair q q_head q_rank rope_factor rope_type router_score
        shared trained_rope_type trained_with_yarn up v v_head vocab"""
    names = set()
    for path in (ROOT / "formats/mappings").glob("*.json"):
        file = json.loads(re.sub(r"(?m)^ *//.*", "", path.read_text()))
        for part in [file, *file["frameworks"].values()] if "frameworks" in file else []:
            names |= {*part.get("sizes", []), *part.get("conditions", [])}
    assert {name for name in names if not name.startswith("_")} == set(public.split())


def test_the_docs_example_adds_a_family(models, tmp_path):
    """Seed-OSS has the tensors of Qwen2."""
    case = models / "megatron-qwen2"
    config = config_of(case / "hf") | {"model_type": "seed_oss", "attention_bias": True}
    base = write_model(tmp_path / "base", config)
    command = ["convert", case / "ckpt", tmp_path / "out", "--to", "hf", "--model", base]
    assert "seed_oss" in refusal(*command)
    run(*command, "--mapping", EXAMPLE)
    assert_same(weights(tmp_path / "out"), weights(case / "hf"))

    write_model(base, config | {"mlp_bias": True})
    assert "no rules for those biases" in refusal(*command, "--force", "--mapping", EXAMPLE)
    assert EXAMPLE.read_text() in (ROOT / "docs/models.md").read_text()


def test_the_man_pages_example_runs(tmp_path):
    page = (ROOT / "man/shardkit-mapping.5").read_text()
    (tmp_path / "mapping.json").write_text(re.findall(r"^\.EX\n(.*?)^\.EE", page, re.S | re.M)[-1])
    gates, ups = torch.rand(2, 2, 3, 4)
    model = {f"model.layers.{n}.gate.weight": gates[n] for n in range(2)}
    model |= {f"model.layers.{n}.up.weight": ups[n] for n in range(2)}
    config = {"num_hidden_layers": 2, "hidden_size": 4, "intermediate_size": 3}
    base, flags = write_model(tmp_path / "base", config, model), ["--mapping", "mapping.json"]
    run("convert", base, "out", "--to", "megatron", *flags, cwd=tmp_path)
    stored = {"decoder.layers.fc1.weight": torch.cat([gates, ups], 1)}
    assert_same(checkpoints.load(tmp_path / "out/release"), stored)


def test_a_file_that_includes_nothing_judges_no_setting_and_knows_no_default(tmp_path):
    checks = [{"refuse": "config.rms_norm_eps != None"}]
    megatron = {"checks": checks, "rules": [{"stored": "w [n]", "hf": "x [n]"}]}
    mapping = {"version": 1, "sizes": {"n": 2}, "frameworks": {"megatron": megatron}}
    (tmp_path / "mine.json").write_text(json.dumps(mapping))
    source = save_megatron_step({"w": torch.ones(2)}, tmp_path / "in", {"qk_l2_norm": True})
    base = write_model(tmp_path / "base", {"model_type": "llama"}, {"x": torch.ones(2)})
    command = ["inspect", source, "--model", base, "--mapping", tmp_path / "mine.json"]
    assert report(*command)["warnings"] == []
    (tmp_path / "mine.json").write_text(json.dumps(mapping | {"takes_defaults": True}))
    assert "rms_norm_eps" in refusal(*command)


@pytest.mark.parametrize(
    "formula, value",
    [("n.is_last", "[0,1]"), ("inner.kinds[1]", '"b"'), ("inner.kinds[2] or inner[0] or 7", "7")],
)
def test_formulas_reach_into_lists_and_conditions(tmp_path, formula, value):
    mapping = mapping_with(conditions={"is_last": "n == 1", "inner": "config.inner"})
    mapping["frameworks"]["torchtitan"]["checks"] = [{"equal": [formula, 0]}]
    (tmp_path / "mine.json").write_text(json.dumps(mapping))
    config = {"model_type": "mine", "n": 2, "inner": {"kinds": ["a", "b"]}}
    base = write_model(tmp_path / "base", config, {"x": torch.ones(2)})
    flags = ["--to", "torchtitan", "--mapping", tmp_path / "mine.json"]
    assert f" {value}, while" in refusal("convert", base, tmp_path / "out", *flags)


@pytest.fixture
def refused(tmp_path):
    """Gives the reason for which a mapping is refused."""
    base = write_model(tmp_path / "base", {"model_type": "mine", "n": 2}, {"x": torch.ones(2)})

    def reason_for(mapping):
        text = mapping if isinstance(mapping, str) else json.dumps(mapping)
        (tmp_path / "mine.json").write_text(text)
        flags = ["--to", "torchtitan", "--mapping", tmp_path / "mine.json"]
        reason = refusal("convert", base, tmp_path / "out", *flags)
        assert "mine.json" in reason and not (tmp_path / "out").exists()
        return reason

    return reason_for


def mapping_with(*rules, **members):
    rules = [{"stored": "w [n]", "hf": "x [n]"}, *rules]
    sizes = {"n": "config.n", "rows": 3, "m": 1} | members.pop("sizes", {})
    return {"version": 1, "sizes": sizes, "frameworks": {"torchtitan": {"rules": rules}}} | members


@pytest.mark.parametrize(
    "rule, cause",
    [
        ({"stored": "a [n]"}, "hf"),
        ({"hf": "b [n]"}, "stored"),
        ({"stored": "a [n]", "hf": "b [n]", "iff": "True"}, "iff"),
        ({"stored": "a", "hf": "b [n]"}, "the dims in [ ] are missing"),
        ({"stored": "a [(n m]", "hf": "b [n m]"}, "an axis is expected"),
        ({"stored": "a [n n]", "hf": "b [n n]"}, "stands twice"),
        ({"stored": "a [n m]", "hf": "b [n]"}, "lacks the axis"),
        ({"stored": "a [n]", "hf": "b [n m]"}, "the other side does not give it"),
        ({"stored": "a [row]", "hf": "b [row]"}, "not among the sizes"),
        ({"stored": "a [n+m]", "hf": "b [n]"}, "a sum of as many terms"),
        ({"stored": "a [n]", "hf": "b [n+_]"}, "only a stored tensor can have padding"),
        ({"stored": "a{n} [m]", "hf": "b [n m]"}, "all that stands between two dots"),
        ({"stored": "a [n]", "hf": [], "zeros": "float"}, "no dtype"),
        ({"stored": "a [n]", "hf": "b [n]", "if": "n >"}, "missing at the end"),
        ({"stored": "a [n]", "hf": "b [n]", "if": "is_odd"}, "is not defined"),
        ({"stored": "a [n]", "hf": "b [n]", "if": "n // 0"}, "has no value"),
        ({"stored": "a [n]", "hf": "x [n]"}, "and so does"),
    ],
)
def test_a_bad_rule_is_named_with_its_cause(refused, rule, cause):
    reason = refused(mapping_with(rule))
    assert "torchtitan, rule 2" in reason and cause in reason


@pytest.mark.parametrize(
    "mapping, cause",
    [
        ('{"version": 1,\n "sizes": }', "line 2"),
        ({"sizes": {}}, "version"),
        ({"version": 1}, "has no rules"),
        (mapping_with(version=2), "it is of version 2"),
        (mapping_with(include="atention"), "attention"),
        (mapping_with(model_types=["other"]), "is for other"),
        (mapping_with(sizes={"n": "config.absent"}), "is None, which is no size"),
        (mapping_with(sizes={"n": "m", "m": "n"}), "depends on itself"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(refused, mapping, cause):
    assert cause in refused(mapping)
