"""Model-parallel pieces become one model, or are refused with the reason."""

import json
import pickle
import re
import shutil
import types

import checkpoints
import pytest
import torch
from harness import ROOT, allow_loss, codes, complaints, key_actions, refusal, report, run
from model_cases import assert_same, config_of, messages, unpack, weights
from safetensors.torch import load_file, save_file

MEGATRON = ["tp2-pp2", "virtual-stages", "tp2-pp2-whole-experts", "latent-attention"]
AUTOTP = ["uneven", "fused", "tied-without-zero", "fewer-groups-than-ranks"]
LAST_OF_FOUR = "mp_rank_01_001/model_optim_rng.pt"
SECOND_RANK = "mp_rank_01_model_states.pt"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("pieces"), "pieces")


def step_of(case):
    [step] = [path for path in (case / "run").iterdir() if path.is_dir()]
    return step


def copy_of_step(case, tmp_path):
    return shutil.copytree(step_of(case), tmp_path / step_of(case).name)


class WithoutMegatron(pickle.Unpickler):
    """Loads the enums in a job's args as None, so that Megatron is not imported."""

    def find_class(self, module, name):
        if module.startswith("megatron"):
            return lambda *_: None
        return super().find_class(module, name)


def edit(file, change):
    reader = types.SimpleNamespace(__name__="pickle", Unpickler=WithoutMegatron)
    state = torch.load(file, weights_only=False, pickle_module=reader)
    change(state)
    torch.save(state, file)


def export(case, step, out):
    return ["convert", step, out, "--to", "hf", "--model", case / "base"]


def to_file(step, out):
    return ["convert", step, out, "--to", "safetensors"]


@pytest.mark.parametrize("name", MEGATRON + AUTOTP)
def test_a_real_jobs_pieces_become_its_model(cases, tmp_path, name):
    case = cases / name
    assert report(*export(case, case / "run", tmp_path / "out"))["warnings"] == []
    assert_same(weights(tmp_path / "out"), weights(case / "want"))
    assert complaints(case / "run", "--model", case / "base") == []


def test_experts_are_joined_with_the_rest_of_the_module(cases, tmp_path):
    written = report(*to_file(cases / "experts/run", tmp_path / "out.safetensors"))
    assert_same(load_file(tmp_path / "out.safetensors"), weights(cases / "experts/want"))
    assert written["warnings"] == []
    rewritten = [line["file"] for line in written["actions"] if line["action"] == "rewrite"]
    assert len(rewritten) == 1 + 4 + 2
    assert "only weights are joined" in key_actions(written)["global_steps"]


def test_the_joined_model_can_be_read_compared_and_averaged(cases, tmp_path):
    source, want = cases / "uneven/run", weights(cases / "uneven/want")
    rows = run("get", source, "model.lm_head.weight", "--slice", "17:21,0").stdout
    assert torch.equal(torch.tensor(json.loads(rows)), want["lm_head.weight"][17:21, 0])
    assert "name one file" in refusal("get", source, "global_steps")
    mean = tmp_path / "mean.safetensors"
    run("average", source, source, "-o", mean, "--to", "safetensors")
    assert_same(load_file(mean), {f"model.{key}": tensor for key, tensor in want.items()})
    run("diff", source, mean, "--values", "--allow-partial")
    assert SECOND_RANK in run("diff", source, mean, "--values", status=1).stdout


def test_an_output_that_could_resume_needs_the_loss_of_state_allowed(cases, tmp_path):
    out = tmp_path / "out"
    words = ["convert", cases / "tied-without-zero/run", out, "--to", "dcp", "--world-size", 3]
    allow_loss("lost-state", "optimizer.*", out, *words)
    assert_same(
        {"lm_head": checkpoints.load(out)["model.lm_head.weight"]},
        {"lm_head": weights(cases / "tied-without-zero/want")["model.embed_tokens.weight"]},
    )
    reason = refusal("reshard", cases / "uneven/run", tmp_path / "other", "--world-size", 3)
    assert "cannot be cut for other ranks, though `shardkit convert` joins" in reason


@pytest.mark.parametrize(
    "name, lost",
    [
        ("tp2-pp2", "mp_rank_0?_001"),
        ("latent-attention", "mp_rank_01"),
        ("tp2-pp2-whole-experts", "mp_rank_01_*"),
        ("tied-without-zero", SECOND_RANK),
        ("uneven", "*mp_rank_01*"),
        ("experts", "layer_0_expert_3_*"),
        ("experts", "[lz]*"),  # every expert, and ZeRO's files
    ],
)
def test_a_lost_last_piece_is_damage(cases, tmp_path, name, lost):
    step = copy_of_step(cases / name, tmp_path)
    for path in list(step.glob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    said = refusal(*to_file(step, tmp_path / "out"), status=1)
    assert "missing-file" in said and re.search("piece is missing|pieces are missing", said)
    assert codes(complaints(step, "--quick", status=1)) == {"missing-file"}


def add_one(module, key):
    return lambda state: state[module][key].add_(1)


@pytest.mark.parametrize(
    "name, file, change",
    [
        ("uneven", SECOND_RANK, add_one("module", "model.norm.weight")),
        ("tp2-pp2", LAST_OF_FOUR, add_one("model", "decoder.final_layernorm.weight")),
        ("tp2-pp2", LAST_OF_FOUR, add_one("model", "output_layer.weight")),
    ],
    ids=["autotp", "megatron", "tied-head"],
)
def test_copies_that_differ_between_pieces_are_a_loss(cases, tmp_path, name, file, change):
    step, out = copy_of_step(cases / name, tmp_path), tmp_path / "out"
    edit(step / file, change)
    allow_loss("drifted-copies", "drifted apart", out, *export(cases / name, step, out))
    assert_same(weights(out), weights(cases / name / "want"))
    [finding] = complaints(step, "--model", cases / name / "base")
    assert (finding["code"], finding["file"]) == ("replica-mismatch", file)


def test_a_config_that_fits_one_ranks_share_does_not_make_copies_of_the_shares(cases, tmp_path):
    config = config_of(cases / "tp2-pp2/base")
    config["intermediate_size"] //= 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = "convert", cases / "tp2-pp2/run", tmp_path / "out", "--to", "hf"
    said = refusal(*words, "--model", tmp_path / "config.json", "--allow", "drifted-copies")
    assert "linear_fc1.weight" in said and "drifted" not in said


def test_shares_without_a_rule_are_not_taken_for_the_whole(cases, tmp_path):
    step, key = copy_of_step(cases / "tp2-pp2", tmp_path), "decoder.layers.0.mlp.linear_fc1.bias"
    shutil.copy(cases / "tp2-pp2/base/config.json", step)
    for file in step.glob("mp_rank_0?_000/*.pt"):
        edit(file, lambda state: state["model"].update({key: torch.zeros(24)}))
    run(*to_file(step, tmp_path / "out.safetensors"))
    assert load_file(tmp_path / "out.safetensors")[f"model.{key}"].shape == (2, 24)


def test_an_experts_file_in_the_place_of_another_is_damage(cases, tmp_path):
    step = copy_of_step(cases / "experts", tmp_path)
    file = "layer_0_expert_{}_mp_rank_00_model_states.pt"
    shutil.copy(step / file.format(1), step / file.format(2))
    assert "another expert's file" in refusal(*to_file(step, tmp_path / "out"), status=1)
    assert [finding["file"] for finding in complaints(step, status=1)] == [file.format(2)]


def test_a_step_is_not_named_for_its_one_loose_file(cases):
    step = step_of(cases / "tp2-pp2")
    assert run("validate", step).stdout.startswith(f"{step}: ok")
    assert ", 0 objects" in run("inspect", cases / "uneven/run", "--digest").stdout


def test_a_piece_of_another_save_is_damage(cases, tmp_path):
    step = copy_of_step(cases / "tp2-pp2", tmp_path)
    edit(step / LAST_OF_FOUR, lambda state: state.update(iteration=9))
    said = refusal(*export(cases / "tp2-pp2", step, tmp_path / "out"), status=1)
    assert "mixed-saves" in said and LAST_OF_FOUR in said


def test_a_piece_that_is_cut_short_is_damage(cases, tmp_path):
    step = copy_of_step(cases / "uneven", tmp_path)
    (step / SECOND_RANK).write_bytes((step / SECOND_RANK).read_bytes()[:3000])
    said = refusal(*to_file(step, tmp_path / "out"), status=1)
    assert "truncated-file" in said and SECOND_RANK in said


def test_a_piece_that_the_job_did_not_save_is_refused(cases, tmp_path):
    step = copy_of_step(cases / "latent-attention", tmp_path)
    shutil.copytree(step / "mp_rank_01", step / "mp_rank_02")
    reason = refusal(*export(cases / "latent-attention", step, tmp_path / "out"))
    assert "mp_rank_02/model_optim_rng.pt is no piece of a job with TP 2, PP 1 and EP 1" in reason


def test_one_pieces_folder_is_not_taken_for_the_whole_in_silence(cases, tmp_path):
    piece = step_of(cases / "latent-attention") / "mp_rank_00"
    assert "../mp_rank_01" in messages(report(*to_file(piece, tmp_path / "out")), "dropped")


def test_tensors_beside_the_model_are_not_dropped_in_silence(cases, tmp_path):
    step = copy_of_step(cases / "uneven", tmp_path)
    edit(step / SECOND_RANK, lambda state: state.update(critic={"weight": torch.ones(2, 2)}))
    assert "critic.*" in messages(report(*to_file(step, tmp_path / "out")), "dropped")


def maps_in(state):
    return state["universal_checkpoint_info"]["affine_map"]


def head_block(state):
    return maps_in(state)["params"][r"^lm_head\.weight$"]["ranks"][1]["pieces"][0]


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda s: s.pop("universal_checkpoint_info"), "do not say how each tensor was cut"),
        (lambda s: maps_in(s).update(version=2), "affine_map is of version 2"),
        (lambda s: maps_in(s)["params"].pop(r"^lm_head\.weight$"), "how 'lm_head.weight' was cut"),
        (lambda s: head_block(s).update(scale=0.5), "it scales the ranks' values"),
        (lambda s: head_block(s).update(source=[0, [1, 37]]), "is no box of [37, 24]"),
        (lambda s: s["module"].pop("lm_head.weight"), "have different keys"),
        (lambda s: s.update(num_experts=[2]), "how tensor parallelism cut the experts"),
        (lambda s: s.update(ds_autoep_layers=[{}]), "AutoEP"),
    ],
)
def test_what_deepspeeds_files_do_not_tell_is_refused(cases, tmp_path, change, reason):
    step = copy_of_step(cases / "uneven", tmp_path)
    edit(step / "mp_rank_00_model_states.pt", change)
    assert reason in refusal(*to_file(step, tmp_path / "out"))
    run("validate", step, "--quick")


def set_arg(name, value):
    return lambda state: setattr(state["args"], name, value)


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda state: state.pop("args"), "has no args"),
        (set_arg("expert_tensor_parallel_size", 4), "cut each expert over 4 ranks"),
        (set_arg("num_layers", 3), "args.num_layers"),
        (
            lambda s: s["model"].update({"decoder.layers.1.mlp.experts.weight1": torch.ones(2)}),
            "nothing tells how the experts lie",
        ),
    ],
)
def test_what_megatrons_files_do_not_tell_is_refused(cases, tmp_path, change, reason):
    case = cases / "latent-attention"
    step = copy_of_step(case, tmp_path)
    edit(step / "mp_rank_00/model_optim_rng.pt", change)
    (step / "run_config.yaml").unlink()
    assert reason in refusal(*export(case, step, tmp_path / "out"))


def test_megatrons_pieces_need_a_model_or_their_own_config(cases, tmp_path):
    case, out = cases / "tp2-pp2", tmp_path / "out"
    step = copy_of_step(case, tmp_path)
    assert "name it with --model" in refusal("convert", step, out, "--to", "hf")
    shutil.copy(case / "base/config.json", step)
    run("convert", step, out, "--to", "hf")
    assert_same(weights(out), weights(case / "want"))


def test_a_rule_must_say_what_is_cut(cases, tmp_path):
    case, mapping = cases / "tp2-pp2", tmp_path / "mapping.json"
    text = (ROOT / "formats/mappings/qwen2.json").read_text()
    words = [*export(case, case / "run", tmp_path / "out"), "--mapping", mapping]
    mapping.write_text(text.replace('"cut": "group",', ""))
    assert 'linear_qkv.bias\', and its rule has no "cut"' in refusal(*words)
    mapping.write_text(text.replace('"cut": "group"', '"cut": "q"'))
    assert "an axis of the stored dims that is in no sum, unlike 'q'" in refusal(*words)


def save_as_nanotron(step):
    """Two ranks' shares of a column-wise, a row-wise and a fused matrix, and a whole norm."""
    whole = {name: torch.rand(8, 6) for name in ("lm_head", "down_proj", "gate_up_proj")}
    every = "None,None,None"
    for rank in range(2):
        rows = [2 * rank, 4 + 2 * rank]
        shares = {
            "lm_head": (
                whole["lm_head"].chunk(2)[rank],
                f"0,4,None|{every}#{4 * rank},{4 * rank + 4},None|{every}",
            ),
            "down_proj": (
                whole["down_proj"].chunk(2, 1)[rank],
                f"{every}|0,3,None#{every}|{3 * rank},{3 * rank + 3},None",
            ),
            "gate_up_proj": (
                torch.cat([whole["gate_up_proj"][row : row + 2] for row in rows]),
                ";".join(f"{2 * i},{2 * i + 2},None#{r},{r + 2},None" for i, r in enumerate(rows)),
            ),
        }
        for name, (share, pairs) in shares.items():
            (step / "model/model" / name).mkdir(parents=True, exist_ok=True)
            header = {"unsharded_shape": "(np.int64(8), 6)", "local_global_slices_pairs": pairs}
            file = f"model/model/{name}/model_weight_pp-rank-1-of-2_tp-rank-{rank}-of-2.safetensors"
            save_file({"data": share.contiguous()}, step / file, header)
    # A job with one tensor-parallel rank still gives the ranks and the header.
    files = {"norm": "model_weight", "embed": "model_weight_pp-rank-0-of-2_tp-rank-0-of-1"}
    for name, file in files.items():
        whole[name] = torch.rand(6)
        (step / "model/model" / name).mkdir()
        header = {"unsharded_shape": "(6,)", "local_global_slices_pairs": "0,6,None#0,6,None"}
        path = step / f"model/model/{name}/{file}.safetensors"
        save_file({"data": whole[name]}, path, header if "rank" in file else {})
    (step / "checkpoint_metadata.json").write_text('{"version": "1.4", "tp": 2, "dp": 1}')
    return {f"model.{name}.weight": tensor for name, tensor in whole.items()}


def test_nanotrons_shares_go_where_their_headers_say(tmp_path):
    want = save_as_nanotron(tmp_path / "10")
    out = tmp_path / "out.safetensors"
    assert report(*to_file(tmp_path / "10", out))["warnings"] == []
    assert_same(load_file(out), want)
    run("diff", tmp_path / "10", out, "--values")


@pytest.mark.parametrize(
    "pairs, status, reason",
    [
        (None, 2, "does not say which slices it holds"),
        ("0,4,None#0,8,2", 2, "no slice of neighbouring rows"),
        ("0,4,None#4,7,None", 2, "differ in size"),
        ("0,3,None#4,7,None", 1, "no chunk holds [7:8, 0:6]"),
        ("0,4,None#0,4,None", 1, "no chunk holds [4:8, 0:6]"),
    ],
)
def test_a_nanotron_header_that_does_not_fit_is_refused(tmp_path, pairs, status, reason):
    save_as_nanotron(tmp_path / "10")
    [file] = (tmp_path / "10").glob("**/lm_head/*tp-rank-1-*")
    header = {"unsharded_shape": "(8, 6)", "local_global_slices_pairs": pairs} if pairs else {}
    save_file({"data": torch.zeros(4, 6)}, file, header)
    assert reason in refusal(*to_file(tmp_path / "10", tmp_path / "out"), status=status)


def test_nanotrons_doubled_names_give_the_same_keys(tmp_path):
    want = save_as_nanotron(tmp_path / "10")
    for file in list((tmp_path / "10").glob("**/*.safetensors")):
        file.rename(file.with_name(file.name.replace("weight", "model_weight.safetensors")))
    run(*to_file(tmp_path / "10", tmp_path / "out.safetensors"))
    assert_same(load_file(tmp_path / "out.safetensors"), want)


def test_a_lost_nanotron_stage_is_never_exported(tmp_path):
    save_as_nanotron(tmp_path / "10")
    shutil.rmtree(tmp_path / "10/model/model/embed")
    reason = refusal(*to_file(tmp_path / "10", tmp_path / "out"))
    assert "no file has weights of stage 0 of their 2" in reason


def test_a_lost_nanotron_file_is_never_exported(tmp_path):
    save_as_nanotron(tmp_path / "10")
    [file] = (tmp_path / "10").glob("**/down_proj/*tp-rank-1-*")
    file.unlink()
    words = to_file(tmp_path / "10", tmp_path / "out")
    assert "no chunk holds [0:8, 3:6]" in refusal(*words, status=1)
    file.symlink_to("nowhere")
    assert f"{file.name} cannot be read" in refusal(*words)


@pytest.mark.parametrize("name", ["torchtitan-0.3.0-qwen3-moe", "torchtitan-0.4.0-deepseek-v3"])
def test_experts_that_are_stacked_by_projection_are_taken_apart(models, tmp_path, name):
    base = models / name / "hf"
    config, want = config_of(base), weights(base)
    stored = {key: tensor for key, tensor in want.items() if ".experts." not in key}
    count = next(
        config[k] for k in ("num_experts", "num_local_experts", "n_routed_experts") if k in config
    )
    for key in want:
        layer, _, projection = key.partition(".experts.0.")
        if projection:
            experts = [want[f"{layer}.experts.{n}.{projection}"] for n in range(count)]
            stored[f"{layer}.experts.{projection.removesuffix('.weight')}"] = torch.stack(experts)
    source = checkpoints.save({f"model.{k}": t for k, t in stored.items()}, tmp_path / "in", 2)
    run("convert", source, tmp_path / "out", "--to", "hf", "--model", base)
    assert_same(weights(tmp_path / "out"), want)
