"""Real Megatron resumes its default optimizer checkpoint under another parallelism.

The judge is Megatron's own fully_reshardable save, by the job that never stopped and by the one that
resumed.
"""

import json

import pytest
from harness import allow_loss, codes, complaints, digests, fixture, run
from optimizer_cases import CASES, UNGATHERED, Case, Parallel, tensors_in

pytestmark = pytest.mark.slow

VIRTUAL = "--num-virtual-stages-per-pipeline-rank 2"
RESUMES = [
    ("gated-tp2-dp2", Parallel(2, pp=2), []),
    ("float32-tp2-pp2", Parallel(3, pp=3), []),
    ("float16-virtual-pp2", Parallel(4, tp=2, pp=2, more=VIRTUAL), []),
    ("experts-ep2-pp2", Parallel(4, ep=4), []),
    ("experts-ep2-pp2", Parallel(2, tp=2), ["--experts", "together"]),
    ("experts-dp3", Parallel(2, ep=2), ["--experts", "apart"]),
]


@pytest.fixture(scope="module")
def saved_job(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")

    def folder_of(name):
        if not (root / name).exists():
            CASES[name].run(root / name, CASES[name].saved)
        return root / name

    return folder_of


@pytest.mark.parametrize(("name", "parallel", "flags"), RESUMES, ids=str)
def test_megatron_resumes_with_equal_state(tmp_path, saved_job, name, parallel, flags):
    saved = saved_job(name)
    run("reshard", saved / "run", tmp_path / "run", "--world-size", parallel.ranks, *flags)

    CASES[name].run(tmp_path, parallel)

    resumed, never_stopped = (
        json.loads((f / "record.json").read_text()) for f in (tmp_path, saved)
    )
    assert (never_stopped["first_step"], resumed["first_step"]) == (0, 3)
    assert resumed["counters"] == never_stopped["counters"]
    assert tensors_in(tmp_path / "truth") == tensors_in(saved / "truth")
    # Under another parallelism the sums are rounded in another order.
    tolerance = 1e-5 if name.startswith("float32") else 2e-2
    assert resumed["losses"] == pytest.approx(never_stopped["losses"], abs=tolerance)


def test_weights_that_lag_their_masters_are_no_damage(tmp_path):
    UNGATHERED.run(tmp_path, UNGATHERED.saved)
    source, out = tmp_path / "run", tmp_path / "out"
    assert codes(complaints(source)) == {"unlike-master"}
    allow_loss("unproven-state", "nothing proves", out, "reshard", source, out, "--world-size", 3)
    # The ranks' weights differ, and each save takes them from other ranks.
    weights = {key: one for key, one in tensors_in(source).items() if "optimizer." not in key}
    assert tensors_in(out) == tensors_in(tmp_path / "truth") | weights


def test_megatron_resumes_from_the_upgraded_form_of_an_old_version(tmp_path):
    """Megatron-Core 0.12 saved it at TP 2, with its common state in a file."""
    source = fixture("ecosystem/megatron-0.12-model-space-tp2-dp2")
    step = tmp_path / "run/iter_0000002"
    run("reshard", source, step, "--world-size", 2, "--upgrade-optimizer")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("2")
    model = """--num-layers 2 --hidden-size 8 --ffn-hidden-size 16 --num-attention-heads 4 --bf16
        --group-query-attention --num-query-groups 2 --swiglu --disable-bias-linear --vocab-size 48
        --position-embedding-type rope --untie-embeddings-and-output-weights --no-load-rng
        --lr 0.01 --min-lr 0.001 --lr-decay-style cosine --train-iters 5 --weight-decay 0.01"""

    Case(model, saved=Parallel(4, tp=2)).run(tmp_path, Parallel(2, pp=2))

    record = json.loads((tmp_path / "record.json").read_text())
    assert record["first_step"] == record["counters"]["step_and_rate"][0] == 2
    resumed = {key: facts["sha256"] for key, facts in tensors_in(tmp_path / "truth").items()}
    assert resumed == digests(step)
