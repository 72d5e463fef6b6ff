"""The configurations on which a patched run must match a stock one."""

from tests.support.training import Scenario
from tests.support.worker import NEW, OLD

# The second pass over a batch has real ratios, and clips some.
_OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05}
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
NON_REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}


def require_input_gradients(trainer):
    """After generating, TRL 0.24 switches checkpoints back on as reentrant ones, which need this."""
    trainer.model.enable_input_require_grads()


def change_the_temperature(trainer):
    """TRL 0.24 scores at the new one, and 1.20 at the one that it was built with."""
    trainer.temperature = 0.5


_BOTH = {
    **{loss: Scenario({"loss_type": loss, **_OFF_POLICY}) for loss in ("grpo", "bnpo", "dr_grpo", "dapo")},
    "on policy": Scenario(),
    "kl with a reference model": Scenario({"beta": 0.1, "temperature": 0.8}),
    "kl with the adapter off": Scenario({"beta": 0.1, **_OFF_POLICY}, lora={}),
    "temperature": Scenario({"temperature": 1.6, **_OFF_POLICY}),
    "sequence-level ratios": Scenario({"importance_sampling_level": "sequence", "loss_type": "grpo", **_OFF_POLICY}),
    "temperature changed later": Scenario(customise=change_the_temperature),
    "entropy quantile": Scenario({"top_entropy_quantile": 0.4}),
    "two-sided clipping": Scenario({"delta": 1.1, **_OFF_POLICY}),
    "generation over two steps": Scenario({"steps_per_generation": 4}),
    "lora": Scenario(lora={}),
    "lora, reentrant checkpoints": Scenario(REENTRANT, lora={}),
    "lora, checkpoints": Scenario(NON_REENTRANT, lora={}, customise=require_input_gradients),
    "full, reentrant checkpoints": Scenario(REENTRANT),
    "full, checkpoints": Scenario(NON_REENTRANT),
    "evaluation": Scenario({"beta": 0.1, "per_device_eval_batch_size": 8}, lora={}, evaluate=True),
    "soft cap": Scenario({"temperature": 0.7, "beta": 0.1, **_OFF_POLICY}, "gemma2", lora={}),
    "soft cap, full": Scenario({"temperature": 1.3}, "gemma2"),
    "multiplier": Scenario(family="cohere"),
    "divisor": Scenario(family="granite"),
    "bias": Scenario(family="phi"),
    "tied embeddings": Scenario(model={"tie_word_embeddings": True}),
    "mixture of experts": Scenario(family="mixtral"),
    "vllm correction": Scenario(source="vllm"),
    "vllm correction, off policy": Scenario(_OFF_POLICY, source="vllm"),
    "pad is eos": Scenario(pad_is_eos=True),
    "truncated rows masked": Scenario({"mask_truncated_completions": True}, completion_lengths=(2, 4)),
    "one-token rows": Scenario(prompt_lengths=(1, 1), completion_lengths=(1, 1)),
}
_NEW_ONLY = {
    **{loss: Scenario({"loss_type": loss, **_OFF_POLICY}) for loss in ("cispo", "sapo", "luspo", "vespo")},
    "entropy bonus": Scenario({"entropy_coef": 0.3}),
    "entropy bonus, lora": Scenario({"entropy_coef": 0.3, "top_entropy_quantile": 0.5}, "gemma2", lora={}),
    "adaptive entropy": Scenario({"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0}),
    "tool masks": Scenario({"beta": 0.1, **_OFF_POLICY}, lora={}, source="tools"),
    "tool masks, no kl": Scenario(source="tools", completion_lengths=(1, 3)),
    "off-policy mask": Scenario({"off_policy_mask_threshold": 0.01, **_OFF_POLICY}),
    "vllm token mask": Scenario({"vllm_importance_sampling_mode": "token_mask"}, source="vllm"),
    "router loss": Scenario({"router_aux_loss_coef": 0.5}, "mixtral"),
    "float32 head": Scenario({"cast_lm_head_to_fp32": True}),
    "padded to a multiple": Scenario({"pad_to_multiple_of": 8}),
}

SCENARIOS = {
    **{(NEW, name): scenario for name, scenario in (_BOTH | _NEW_ONLY).items()},
    **{(OLD, name): scenario for name, scenario in _BOTH.items()},
}
