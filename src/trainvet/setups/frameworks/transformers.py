"""transformers: `from_pretrained`, and the Trainer's optimizer and its way of resuming."""

import copy
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from trainvet.checkpoints.checkpoint import Checkpoint
from trainvet.core.tree import Fields
from trainvet.core.urls import is_url
from trainvet.findings import Skipped
from trainvet.setups.frameworks.framework import TRAINER, Framework, is_instance
from trainvet.setups.load_hooks import meta_state
from trainvet.setups.setup import RunLength, Setup
from trainvet.setups.side_effects import without_side_effects
from trainvet.setups.weight_loader import WeightLoader, config_beside, folder_of
from trainvet.setups.weight_match import Converted, WeightMatch
from trainvet.setups.wrappers import unwrap
from trainvet.user_code.tracebacks import Failure, user_errors

_MODELS = "transformers.modeling_utils"
_WEIGHTS_FILE = re.compile(r"(pytorch_)?model(\.\w+)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")
# Parts of a base model that only some tasks use, so that published weights often lack them.
_TASK_PARTS = {"pooler", "mask_token", "masked_spec_embed"}


def _is_version_4() -> bool:
    return str(sys.modules["transformers"].__version__).startswith("4.")


def _meta_options() -> dict[str, Any]:
    """Since version 5, kernels may be downloaded for the device unless that is turned off."""
    return {"device_map": "meta"} | ({} if _is_version_4() else {"use_kernels": False})


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the progress bar and the report of a load that is only tried."""
    logging = sys.modules["transformers.utils.logging"]
    verbosity, has_bars = logging.get_verbosity(), logging._tqdm_active
    logging.set_verbosity(logging.CRITICAL)
    vars(logging)["_tqdm_active"] = False  # its own switch would also set those of the Hub
    try:
        with without_side_effects():
            yield
    finally:
        logging.set_verbosity(verbosity)
        vars(logging)["_tqdm_active"] = has_bars


class FromPretrained(WeightLoader):
    """Its conversions change with each release, so the real one is run, on the meta device."""

    name = "from_pretrained"
    follows_moved_layers = False
    accepts_tied = True
    assumptions = ("from_pretrained is given the target's config, and not the folder's.",)
    missing_hint = "from_pretrained initialises them at random. Check the model's class and config."
    unexpected_hint = "from_pretrained drops them. Check the model's class and config."
    new_head_hint = "pass ignore_mismatched_sizes=True to from_pretrained"

    def __init__(self, model: nn.Module, saved_classes: object, *, has_run: bool) -> None:
        super().__init__(model, unwraps=True)
        self.has_run = has_run  # then the target has dealt with any other size
        name = type(self.model).__name__
        self.is_same_class = isinstance(saved_classes, list) and name in saved_classes

    def load(self, match: WeightMatch) -> WeightMatch:
        if match.is_complete:
            return match
        model: Any = self.model
        try:
            with _quietly():
                built, report = type(model).from_pretrained(
                    None,
                    config=copy.deepcopy(model.config),
                    state_dict=meta_state(match),
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    **_meta_options(),
                )
        except Exception as error:
            reason = f"without values, it raised {Failure.of(error).text[:200]}"
            skipped = Skipped("from_pretrained's renames", reason)
            renamed = _with_legacy_renames(model, match).with_best_prefix()
            return replace(super().load(renamed), skipped=(skipped,))
        shapes = {name: tuple(value.shape) for name, value in built.state_dict().items()}
        shapes |= dict(_saved_shapes(model, match, report["mismatched_keys"]))
        absent = {*report["missing_keys"], *match.tied}
        saved = {
            name: match.saved.get(name) or Converted(shape)
            for name, shape in shapes.items()
            if name not in absent
        }
        unexpected = sorted(report["unexpected_keys"])
        return replace(match, saved=saved | {name: match.saved.get(name) for name in unexpected})

    def intended(self, loaded: WeightMatch) -> set[str]:
        """A whole base model, saved with another task's head."""
        model: Any = self.model
        body = {model.base_model_prefix, *dict(model.base_model.named_children())}
        body |= {name for name, _ in model.base_model.named_parameters(recurse=False)}
        output = getattr(model.get_output_embeddings(), "weight", None)

        def is_optional(name: str, or_head: bool) -> bool:
            parts = name.split(".")
            return (or_head and parts[0] not in body) or not _TASK_PARTS.isdisjoint(parts)

        # A class that lacks its own head has lost it, and nobody means to train an LM head anew.
        new = {name for name in loaded.missing if is_optional(name, not self.is_same_class)}
        new = {name for name in new if loaded.live[name].value is not output}
        if len(new) < len(loaded.missing) or not loaded.matched:
            return set()
        if self.has_run:
            new |= {
                n
                for n in loaded.mismatched
                if is_optional(n, True) or self._embeds_tokens(loaded.live[n].value)
            }
        return new | {name for name in loaded.unexpected if is_optional(name, True)}

    def _embeds_tokens(self, weight: object) -> bool:
        model: Any = self.model
        with suppress(NotImplementedError):  # as for a model of images or sound
            return getattr(model.get_input_embeddings(), "weight", None) is weight
        return False


def _with_legacy_renames(model: Any, match: WeightMatch) -> WeightMatch:
    """Do what every release does, for those such as 4.46 that cannot load without values."""
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), r"position_ids\Z", r"inv_freq\Z"]
    saved = {}
    for name, node in match.saved.items():
        if name not in match.live:
            if any(re.search(pattern, name) for pattern in ignored):
                continue
            name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        saved[name] = node
    return replace(match, saved=saved)


def _saved_shapes(
    model: Any, match: WeightMatch, mismatched: Iterable[Any]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Late releases of version 4 give only the names, and not the shapes with them."""
    prefix = f"{model.base_model_prefix}."
    for entry in mismatched:
        if isinstance(entry, str):
            names = (entry, prefix + entry, entry.removeprefix(prefix))
            node = next((match.saved[name] for name in names if name in match.saved), None)
            yield entry, tuple(getattr(node, "shape", ()))
        else:
            yield entry[0], tuple(entry[1])


class TrainerResume(WeightLoader):
    """`resume_from_checkpoint` calls load_state_dict with strict=False, and converts nothing."""

    name = "the Trainer's resume_from_checkpoint"
    accepts_tied = True
    missing_hint = "Without FSDP, the Trainer only logs this. Check the model's class and config."
    unexpected_hint = "The Trainer drops them. Check the model's class and config."

    def __init__(self, model: nn.Module, pretrained: FromPretrained | None) -> None:
        super().__init__(model, unwraps=True)
        self.pretrained = pretrained
        self.follows_moved_layers = pretrained is None

    def load(self, match: WeightMatch) -> WeightMatch:
        unsaved = set(getattr(self.model, "_keys_to_ignore_on_save", None) or ()) - {*match.saved}
        match = replace(match, live={n: e for n, e in match.live.items() if n not in unsaved})
        loaded = super().load(match)
        if loaded.missing and self.pretrained and self.pretrained.load(match).is_complete:
            self.missing_hint = self.unexpected_hint = (
                "from_pretrained converts these keys, and the Trainer does not. Build the model "
                "with from_pretrained on this folder, and then resume."
            )
        return loaded


def _loader(checkpoint: Checkpoint, found: WeightMatch, setup: Setup) -> WeightLoader | None:
    root, file = checkpoint.root, checkpoint.document.file or ""
    config = config_beside(checkpoint, found.path, "config.json")
    is_named = os.path.isdir(file) or _WEIGHTS_FILE.fullmatch(os.path.basename(file.split("?")[0]))
    is_of_trainer = isinstance(root, Fields) and "trainer_state" in root
    resumes = (
        is_of_trainer and setup.optimizer is not None and bool(checkpoint.structure.optimizers)
    )
    is_loaded = _was_loaded_from(unwrap(setup.model), folder_of(checkpoint, found.path))
    pretrained = None
    is_saved_pretrained = is_named and (config is not None or is_url(file))
    if is_saved_pretrained and is_instance(unwrap(setup.model), _MODELS, "PreTrainedModel"):
        pretrained = FromPretrained(
            setup.model, (config or {}).get("architectures"), has_run=is_loaded and not resumes
        )
    # A model that was built from this very folder has its weights before the Trainer starts.
    if (resumes and not is_loaded) or (is_of_trainer and pretrained is None):
        return TrainerResume(setup.model, pretrained)
    return pretrained


def _was_loaded_from(model: nn.Module, folder: str) -> bool:
    source = str(getattr(model, "name_or_path", ""))
    if not (source and folder and os.path.realpath(source) == os.path.realpath(folder)):
        return False
    # A model that has only the folder's config has its name too, but no weight marked as loaded.
    if _is_version_4():  # which marks modules, however they got their values
        return not model.training  # as from_pretrained leaves it
    return any(getattr(p, "_is_hf_initialized", False) for p in model.parameters())


def is_trainer(value: object) -> bool:
    return is_instance(value, "transformers.trainer", "Trainer")


def _parts_of(trainer: Any) -> dict[str, Any] | None:
    if not is_trainer(trainer):
        return None
    parts = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    return {"model": trainer.model, **parts, TRAINER: trainer}


def _with_optimizer(setup: Setup, run: RunLength) -> Setup | None:
    if not is_trainer(setup.others.get(TRAINER)):
        return None
    if setup.scheduler is not None:
        return replace(setup, stepping=replace(setup.stepping, unit=setup.stepping.unit or "step"))
    trainer = copy.copy(setup.others[TRAINER])  # which keeps what it builds
    steps = _training_steps(trainer) or run.total_steps
    with user_errors("building the Trainer's optimizer"), without_side_effects():
        if setup.optimizer is not None:
            trainer.optimizer = _with_own_groups(setup.optimizer)
        trainer.create_optimizer()
        if steps:
            trainer.create_scheduler(steps, trainer.optimizer)
    if not steps:
        skipped = Skipped("the Trainer's schedule", "it has neither a dataset nor max_steps")
        setup = replace(setup, skipped=(*setup.skipped, skipped))
    stepping = replace(setup.stepping, unit="step", length=steps)
    return replace(
        setup, optimizer=trainer.optimizer, scheduler=trainer.lr_scheduler, stepping=stepping
    )


def _with_own_groups(optimizer: Any) -> Any:
    """Return a copy to build a scheduler on, which sets the groups' learning rates."""
    made = object.__new__(type(optimizer))
    shared = {id(group["params"]): group["params"] for group in optimizer.param_groups}
    vars(made).update(vars(optimizer), param_groups=copy.deepcopy(optimizer.param_groups, shared))
    return made


def _training_steps(trainer: Any) -> int | None:
    """Counted here, since `get_train_dataloader` registers its loader with the accelerator."""
    args = trainer.args
    if args.max_steps > 0 or not hasattr(trainer.train_dataset, "__len__"):
        return int(args.max_steps) if args.max_steps > 0 else None
    batches = len(trainer.train_dataset) / (args.train_batch_size * args.world_size)
    batches = math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)
    per_epoch = max(math.ceil(batches / args.gradient_accumulation_steps), 1)
    return math.ceil(float(args.num_train_epochs) * per_epoch)


@contextmanager
def _from_pretrained_on_meta(base: Any) -> Iterator[None]:
    """It refuses to run under `torch.device("meta")`, unless it is also told to load there."""
    original, resize = vars(base)["from_pretrained"], base.resize_token_embeddings

    def from_pretrained(kind: Any, *arguments: Any, **keywords: Any) -> Any:
        with _quietly():
            return original.__func__(kind, *arguments, **keywords | _meta_options())

    def resize_token_embeddings(model: Any, *arguments: Any, **keywords: Any) -> Any:
        # By default the new rows are drawn around the mean of the old, which needs their values.
        return resize(model, *arguments[:2], **keywords | {"mean_resizing": False})

    base.from_pretrained = classmethod(from_pretrained)
    base.resize_token_embeddings = resize_token_embeddings
    try:
        yield
    finally:
        base.from_pretrained, base.resize_token_embeddings = original, resize


def _on_meta() -> AbstractContextManager[None] | None:
    models = sys.modules.get(_MODELS)
    return _from_pretrained_on_meta(models.PreTrainedModel) if models else None


FRAMEWORK = Framework(
    parts_of=_parts_of, with_optimizer=_with_optimizer, loader=_loader, on_meta=_on_meta
)
