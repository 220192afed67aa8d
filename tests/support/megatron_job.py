"""Real Megatron on one CPU process: megatron_job.py HF_FOLDER RESULT FLAG...

It builds the dense model of HF_FOLDER/config.json as pretrain_gpt.py would. With --load it loads
that; with --save it saves random weights. RESULT gets the logits for the tokens in RESULT.tokens.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel, utils
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training import argument_utils, arguments, checkpointing, global_vars, initialize
from megatron.training.models.gpt import GPTModelBuilder

WITHOUT_A_GPU = """--transformer-impl local --distributed-backend gloo --use-cpu-initialization
    --no-rope-fusion --no-persist-layer-norm --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion"""
ANY_RUN = """--eval-iters 0 --eval-interval 100 --save-interval 100 --mock-data --no-one-logger
    --tokenizer-type NullTokenizer --ckpt-format torch_dist"""
WEIGHTS_ONLY = """--seq-length 32 --micro-batch-size 1 --train-iters 10 --lr 1e-4 --no-save-optim
    --no-save-rng"""


def is_gpu(device):
    return type(device) is int or isinstance(device, torch.device | str) and "cuda" in str(device)


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Makes on the CPU each tensor that is asked for on a GPU."""

    def __torch_function__(self, function, types, positional=(), named=None):
        named = dict(named or {})
        named.pop("pin_memory", None)
        if is_gpu(named.get("device")):
            named["device"] = "cpu"
        if function is torch.Tensor.to:
            positional = ["cpu" if is_gpu(one) else one for one in positional]
        if function is torch.Tensor.cuda:
            return positional[0]
        if function is torch.Tensor.type and len(positional) == 1 and not named:
            # Megatron's optimizers tell the dtypes apart by names such as torch.cuda.FloatTensor.
            return function(*positional).replace("torch.", "torch.cuda.")
        return function(*positional, **named)


def pretend_to_have_a_gpu():
    """Replaces no arithmetic and no checkpoint code."""
    cuda = torch.cuda
    cuda.current_device = lambda: 0
    cuda.device_count = lambda: 1
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_device_properties = lambda *_: mock.Mock(major=8, minor=0)
    for name in ("synchronize", "set_device", "Stream", "Event", "current_stream", "stream"):
        setattr(cuda, name, mock.MagicMock())
    streams = tensor_parallel.random
    cuda.get_rng_state = streams._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = streams._set_cuda_rng_state = mock.Mock()


def flags_for(config):
    heads = config["num_attention_heads"]
    values = {
        "num-layers": config["num_hidden_layers"],
        "hidden-size": config["hidden_size"],
        "ffn-hidden-size": config["intermediate_size"],
        "num-attention-heads": heads,
        "num-query-groups": config["num_key_value_heads"],
        "kv-channels": config.get("head_dim") or config["hidden_size"] // heads,
        "vocab-size": config["vocab_size"],
        "max-position-embeddings": config["max_position_embeddings"],
        "normalization": "RMSNorm",
        "norm-epsilon": config["rms_norm_eps"],
        "position-embedding-type": "rope",
        "rotary-base": int(config.get("rope_parameters", config)["rope_theta"]),
    }
    flags = [f"--{name}={value}" for name, value in values.items()]
    flags += ["--group-query-attention", "--swiglu", "--disable-bias-linear"]
    return flags + ["--untie-embeddings-and-output-weights"] * (not config["tie_word_embeddings"])


def initialize_megatron(flags):
    """Returns the settings that Megatron makes of the flags."""
    sys.argv[1:] = [*WITHOUT_A_GPU.split(), *ANY_RUN.split(), *flags]
    args = arguments.parse_and_validate_args()
    data = argument_utils.gpt_data_config_from_args(args)
    settings = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)
    settings.validate()
    global_vars.set_run_config(settings)
    initialize.initialize_megatron(
        allow_no_cuda=True, skip_dependency_compilation=True, training=True
    )
    return settings


def build_model(flags):
    settings = initialize_megatron([*WEIGHTS_ONLY.split(), *flags])
    groups = ProcessGroupCollection.use_mpu_process_groups()
    [model] = GPTModelBuilder(settings.model).build_distributed_models(groups, wrap_with_ddp=False)
    return utils.unwrap_model(model).eval().requires_grad_(False)


def main(folder, result, *flags):
    config = json.loads(Path(folder, "config.json").read_text())
    model = build_model([*flags_for(config), *flags])
    for parameter in model.parameters():
        # A weight that the checkpoint does not fill then shows in the logits.
        parameter.fill_(torch.nan) if "--load" in flags else parameter.normal_(std=0.5)
    if "--load" in flags:
        checkpointing.load_checkpoint([model], None, None, restore_training_state=True)
    else:
        checkpointing.save_checkpoint(10, [model], None, None, 0)
    tokens = torch.load(f"{result}.tokens")
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    logits = model(tokens, positions, None, runtime_gather_output=True)
    torch.save(logits[..., : config["vocab_size"]].clone(), result)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_DEVICE_MAX_CONNECTIONS="1")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    pretend_to_have_a_gpu()
    with tempfile.TemporaryDirectory() as meeting, OnTheCpu():
        dist.init_process_group("gloo", f"file://{meeting}/store", rank=0, world_size=1)
        main(*sys.argv[1:])
        dist.destroy_process_group()
