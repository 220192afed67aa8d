"""The settings of the tiny DeepSpeed jobs that make the fixtures and judge the slow tests."""

from dataclasses import dataclass, field

# Every world size from 1 to 6 divides it, so one config serves them all.
BATCH = 60


@dataclass
class Job:
    stage: int
    zero: dict = field(default_factory=dict)  # further fields of zero_optimization
    other: dict = field(default_factory=dict)  # further fields of the config
    optimizer: str = "adamw"
    frozen: tuple = ()
    tied: bool = False
    scalar: bool = True  # whether the parameter `gain` has no dimensions
    empty_parameters: bool = False
    exclude_frozen: bool = False

    def config(self):
        warmup = {"warmup_min_lr": 0.02, "warmup_max_lr": 0.06, "warmup_num_steps": 8}
        buckets = {"reduce_bucket_size": 500, "allgather_bucket_size": 500}
        config = {
            "train_batch_size": BATCH,
            "bf16": {"enabled": True},
            "scheduler": {"type": "WarmupLR", "params": warmup},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": self.stage, **buckets, **self.zero},
        }
        if self.optimizer == "muon":
            config["optimizer"] = {"type": "Muon", "params": {"lr": 0.02, "torch_adam": True}}
            config["zero_optimization"]["reduce_scatter"] = False
        if self.optimizer == "fused":
            # DeepSpeed compiles its FusedAdam for this.
            config["optimizer"] = {"type": "Adam", "params": {"betas": [0.8, 0.95]}}
        return config | self.other


FP32 = {"bf16": {"enabled": False}}
FROZEN = ("second.weight",)
VECTORS = ("gain", "first.bias", "third.bias")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ROUND_ROBIN = {"round_robin_gradients": True}
BF16_STATES = {
    "enabled": True,
    "bf16_master_weights_and_grads": True,
    "bf16_optimizer_states": True,
}

JOBS = {
    "stage0": Job(0),
    "stage1-frozen-tied": Job(1, frozen=FROZEN, tied=True),
    "stage1-bf16-optimizer": Job(1, other={"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage1-round-robin": Job(1, ROUND_ROBIN),
    "stage2-aligned-round-robin": Job(2, ROUND_ROBIN | {"parameter_alignment": True}),
    "stage2-sgd": Job(2, optimizer="sgd"),
    "stage2-muon": Job(2, optimizer="muon"),
    # ds_to_universal fails on a stage 2 parameter that has no dimensions.
    "stage2-frozen-tied": Job(2, frozen=FROZEN, tied=True, scalar=False),
    "stage2-fp32": Job(2, other=FP32),
    "stage2-offload": Job(2, OFFLOAD),
    "stage2-bf16-states": Job(2, other={"bf16": BF16_STATES}),
    "stage2-empty-parameters": Job(2, empty_parameters=True),
    "stage2-frozen-excluded": Job(2, frozen=FROZEN, exclude_frozen=True),
    "stage3-sub-groups": Job(3, {"sub_group_size": 8}, frozen=FROZEN, tied=True),
    "stage3-frozen-tied": Job(3, frozen=FROZEN, tied=True),
    "stage3-fp32": Job(3, other=FP32),
    "stage3-offload": Job(3, OFFLOAD),
    "stage3-muon": Job(3, {"sub_group_size": 8}, optimizer="muon"),
    "stage3-empty-group": Job(3, frozen=VECTORS),
    "stage3-mixed-dtypes": Job(
        3, {"sub_group_size": 25.0}, {"data_types": {"keep_in_fp32_modules": ["second", "gain"]}}
    ),
    "stage3-frozen-excluded": Job(3, frozen=FROZEN, exclude_frozen=True),
}

# The jobs that go on under FSDP2, which takes no parameter without dimensions.
PLAIN = {"frozen": FROZEN, "tied": True, "scalar": False}
MOVING_JOBS = {
    "moving-stage2": Job(2, ROUND_ROBIN, FP32, **PLAIN),
    "moving-stage3": Job(3, {"sub_group_size": 8}, FP32, **PLAIN),
    "moving-stage3-fused": Job(3, {"sub_group_size": 8}, FP32, optimizer="fused", **PLAIN),
    "moving-stage2-sgd": Job(2, other=FP32, optimizer="sgd", **PLAIN),
    "moving-stage2-bf16": Job(2, **PLAIN),
    "moving-stage3-bf16": Job(3, **PLAIN),
}
