"""Plain PyTorch: its own wrappers, and the names that people choose in their own loops."""

from typing import Any

from trainvet.conventions.frameworks.framework import Classes, Framework

# The attributes in which wrappers hold the real module.
PARALLEL_MODULE = "module"
COMPILED_MODULE = "_orig_mod"


def _classes(dataset: Any) -> Classes | None:
    for name in ("num_classes", "n_classes", "classes"):
        value = getattr(dataset, name, None)
        number = len(value) if isinstance(value, list | tuple) else value
        if type(number) is int and number > 1:
            return Classes(number, f"dataset.{name}")
    return None


FRAMEWORK = Framework(
    keys={
        "epoch": (
            "epoch current_epoch cur_epoch epoch_idx epoch_num last_epoch start_epoch "
            "train_state/epoch training_state/epoch state/epoch"
        ),
        "step": (
            "global_step global_steps step iteration iter iter_num num_updates steps train_step "
            "global_iter num_steps iterations train_state/global_step train_state/step "
            "training_state/step training_state/global_step state/global_step state/step"
        ),
        "weights": (
            "model_state_dict state_dict model model_state model_weights model_dict net network "
            "net_state_dict module weights params"
        ),
        "settings": (
            "args config cfg conf configs hparams hyperparameters hyperparams settings opt opts "
            "options flags params train_args model_args model_config"
        ),
        "metrics": (
            "metrics metric results scores stats extras logs history losses val_metrics "
            "eval_metrics test_metrics train_metrics val valid validation eval train test "
            "train_state training_state"
        ),
        "optimizer_name": "optimizer_type optimizer_name",
        "internal": "rng_state rng_states random_state",
    },
    prefixes=(f"{PARALLEL_MODULE}.", "model.", "net.", "network.", "backbone."),
    # A single block can be compiled, sharded or checkpointed.
    inner_prefixes=(f"{COMPILED_MODULE}.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."),
    classes_of=_classes,
)
