"""Lightning: its Trainer, `configure_optimizers`, its way of loading, and Fabric's wrappers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.conventions.frameworks.lightning import module_of
from trainvet.core.tree import Fields, Path
from trainvet.findings import Skipped
from trainvet.setups.frameworks.framework import TRAINER, Framework, is_instance
from trainvet.setups.model_copy import StayOnMeta, copy_on_meta, copy_sharing_values
from trainvet.setups.setup import RunLength, Setup, Stepping
from trainvet.setups.side_effects import without_side_effects
from trainvet.setups.weight_loader import WeightLoader
from trainvet.setups.weight_match import WeightMatch
from trainvet.setups.wrappers import unwrap
from trainvet.user_code.tracebacks import Failure

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# What `fit` calls before it loads a checkpoint, in order, with the arguments.
_LAYER_HOOKS: dict[str, dict[str, str]] = {"setup": {"stage": "fit"}, "configure_model": {}}
_FABRIC_WRAPPERS = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def is_lightning(value: object, name: str, submodule: str = "") -> bool:
    """Return whether it is an instance of this class, under either of the package's names."""
    return any(is_instance(value, package + submodule, name) for package in _PACKAGES)


def run_length(trainer: Any, batches: float) -> RunLength:
    """Return what a Trainer plans, given the batches of an epoch, which may be infinite."""
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if batches < math.inf else None
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None
    limits = (trainer.max_steps, (epochs or 0) * (per_epoch or 0))
    steps = min((limit for limit in limits if limit > 0), default=None)
    return RunLength(
        steps, math.ceil(steps / per_epoch) if steps and per_epoch else epochs, per_epoch
    )


def _is_module(model: object) -> bool:
    return is_lightning(model, "LightningModule")


def _overrides(model: object, method: str) -> bool:
    defined_in = getattr(getattr(model, method, None), "__module__", None) or _PACKAGES[0]
    return not defined_in.startswith(_PACKAGES)


class _NeedsTrainerError(Exception):
    """Its argument is the attribute of the Trainer that was asked for."""


class _StandInTrainer:
    """What a module's hooks usually ask of `self.trainer`, for one process."""

    def __init__(self, module: Any, run: RunLength) -> None:
        known = {
            "estimated_stepping_batches": run.total_steps,
            "max_steps": run.steps or (-1 if run.epochs else None),
            "max_epochs": run.epochs,
            "num_training_batches": run.steps_per_epoch,
        }
        vars(self).update({name: value for name, value in known.items() if value is not None})
        self.model = self.lightning_module = module
        self.world_size = self.num_devices = self.num_nodes = self.accumulate_grad_batches = 1
        self.global_rank = self.local_rank = self.global_step = self.current_epoch = 0
        self.is_global_zero = True

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, which nn.Module would take for one of its own properties.
        raise AttributeError(name) if name.startswith("_") else _NeedsTrainerError(name)


def _parts_of(trainer: Any) -> dict[str, Any] | None:
    if not is_lightning(trainer, "Trainer"):
        return None
    first, *later = trainer.optimizers or [None]
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    return {
        "model": module_of(trainer),
        "optimizer": first,
        "scheduler": next((found for found in schedulers if found.optimizer is first), None),
        **{f"optimizer_{number}": other for number, other in enumerate(later, 1)},
        TRAINER: trainer,
    }


def _known_length(setup: Setup, asked: RunLength) -> RunLength:
    """What the user says comes before what a Trainer plans."""
    trainer: Any = setup.others.get(TRAINER)
    if asked.steps or asked.epochs or not is_lightning(trainer, "Trainer"):
        return asked
    batches = (asked.steps_per_epoch or 0) * trainer.accumulate_grad_batches
    return run_length(trainer, batches or trainer.num_training_batches)


def _lacks_optimizer(setup: Setup) -> bool:
    """A module that comes with an optimizer must not be replaced by a copy."""
    return setup.optimizer is None and _is_module(unwrap(setup.model))


def _why_failed(method: str, error: Exception) -> str:
    if not isinstance(error, _NeedsTrainerError):
        return f"outside a Trainer, {method} raised {Failure.of(error).text}"
    reason = f"{method} reads trainer.{error}"
    if str(error) in vars(_StandInTrainer(None, RunLength(1, 1, 1))):
        reason += "; `plan` takes the run's length as --epochs and --steps-per-epoch"
    return reason


def _with_layers(setup: Setup, run: RunLength) -> Setup | None:
    own = unwrap(setup.model)
    hooks = [name for name in _LAYER_HOOKS if _lacks_optimizer(setup) and _overrides(own, name)]
    if not hooks:
        return None
    module, reasons = copy_on_meta(own), []  # without values, since they may load or reset weights
    module.trainer = _StandInTrainer(module, _known_length(setup, run))
    for name in hooks:
        try:
            with without_side_effects(), StayOnMeta():
                getattr(module, name)(**_LAYER_HOOKS[name])
        except Exception as error:
            reasons.append(_why_failed(name, error))
    return replace(setup, model=module, why_no_layers=next(iter(reasons), None))


def _with_optimizer(setup: Setup, run: RunLength) -> Setup | None:
    own = unwrap(setup.model)
    if not (_lacks_optimizer(setup) and _overrides(own, "configure_optimizers")):
        return None
    module = copy_sharing_values(own)  # since the method may freeze layers, or keep its optimizer
    module.trainer = _StandInTrainer(module, run := _known_length(setup, run))
    try:
        with without_side_effects():
            configured = list(_flatten(module.configure_optimizers()))
    except Exception as error:
        return replace(setup, why_no_optimizer=_why_failed("configure_optimizers", error))
    optimizers = [part for part in configured if hasattr(part, "param_groups")]
    if not optimizers:
        return None
    others = {f"optimizer_{number}": other for number, other in enumerate(optimizers) if number}
    setup = replace(setup, model=module, optimizer=optimizers[0], others={**setup.others, **others})
    later = [other.param_groups for other in others.values()]
    for part in configured:
        options = part if isinstance(part, Mapping) else {"scheduler": part}
        driven = getattr(options["scheduler"], "optimizer", None)
        is_later = any(getattr(driven, "param_groups", None) is groups for groups in later)
        if not hasattr(part, "param_groups") and not is_later:
            setup = replace(setup, scheduler=options["scheduler"])
            # With manual optimization the module steps it itself.
            return _as_stepped(setup, options, run) if module.automatic_optimization else setup
    return setup


def _flatten(configured: Any) -> Iterator[Any]:
    """Yield the optimizers, and the schedulers or their mappings of options."""
    if isinstance(configured, list | tuple):
        for part in configured:
            yield from _flatten(part)
    elif isinstance(configured, Mapping) and "optimizer" in configured:
        yield from _flatten([configured["optimizer"], configured.get("lr_scheduler")])
    elif configured is not None and (
        not isinstance(configured, Mapping) or "scheduler" in configured
    ):
        yield configured


def _as_stepped(setup: Setup, options: Mapping[str, Any], run: RunLength) -> Setup:
    unit, pace = options.get("interval", "epoch"), Fraction(1, options.get("frequency", 1))
    batches = run.steps_per_epoch if unit == "step" else None
    units = run.total_steps if unit == "step" else run.epochs
    return replace(
        setup, stepping=Stepping(unit, pace, counts_anew_after=batches, run_length=units)
    )


def _as_its_trainer_steps(setup: Setup) -> Setup:
    trainer: Any = vars(module := unwrap(setup.model)).get("_trainer")
    if is_lightning(trainer, "Trainer") and module.automatic_optimization:
        for config in trainer.lr_scheduler_configs:
            if config.scheduler is setup.scheduler:
                run = run_length(trainer, trainer.num_training_batches)
                return _as_stepped(setup, vars(config), run)
    return setup


def _unwrapped(setup: Setup) -> Setup:
    if any(is_instance(setup.model, module, "_FabricModule") for module in _FABRIC_WRAPPERS):
        setup = replace(setup, model=setup.model.get_submodule("_original_module"))
    if any(is_instance(setup.optimizer, module, "_FabricOptimizer") for module in _FABRIC_WRAPPERS):
        setup = replace(setup, optimizer=setup.optimizer.optimizer)
    return _as_its_trainer_steps(setup)


class LoadFromCheckpoint(WeightLoader):
    name = "Lightning"
    assumptions = ("The run resumes with ckpt_path. load_from_checkpoint takes the weights alone.",)

    def load(self, match: WeightMatch) -> WeightMatch:
        loaded = super().load(match)
        if loaded.is_complete or not _overrides(self.model, "on_load_checkpoint"):
            return loaded
        skipped = Skipped("on_load_checkpoint", "it was not run, and may change these keys")
        return replace(loaded, skipped=(*loaded.skipped, skipped))

    def intended(self, loaded: WeightMatch) -> set[str]:
        """With `strict_loading` off, a module saves only the parts that it trains."""
        if getattr(self.model, "strict_loading", True) or not loaded.matched:
            return set()
        entries = ((name, loaded.live[name].value) for name in loaded.missing)
        return {name for name, value in entries if not getattr(value, "requires_grad", False)}

    def optimizer_path(self, weights: Path) -> Path:
        return "optimizer_states", 0


def _loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    is_own = isinstance(checkpoint.root, Fields) and "pytorch-lightning_version" in checkpoint.root
    if is_own and _is_module(unwrap(setup.model)):
        return LoadFromCheckpoint(unwrap(setup.model))
    return None


def _why_no_resume(checkpoint: Checkpoint, loaded: WeightMatch, setup: Setup) -> str | None:
    if setup.why_no_layers and loaded.unexpected:
        return "the optimizer may lack layers that were not built"
    return None


FRAMEWORK = Framework(
    parts_of=_parts_of,
    unwrapped=_unwrapped,
    with_layers=_with_layers,
    with_optimizer=_with_optimizer,
    loader=_loader,
    why_no_resume=_why_no_resume,
)
