"""Call a target with those of the options that it declares."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from trainvet.core.errors import TargetError, UsageError
from trainvet.core.signals import separate_signal_handlers
from trainvet.core.text import listing
from trainvet.user_code.config_fields import field
from trainvet.user_code.configs import load_config, name_of
from trainvet.user_code.importing import calling_target, did_you_mean, import_target, split_spec
from trainvet.user_code.introspection import call_with_variables
from trainvet.user_code.target_options import RawValue, TargetOptions, assignments
from trainvet.user_code.tracebacks import user_errors

DEFAULT_BATCH_SIZE = 4
_CONFIG_NAMES = ("cfg", "conf", "args", "opt", "opts", "hparams")
_HOW_TO_PASS = {"config": "--config FILE"} | {name: f"--arg {name}=@" for name in _CONFIG_NAMES}
_Parameters = Mapping[str, inspect.Parameter]
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class BuiltTarget:
    value: Any
    config: Any
    name: str  # for messages
    given: frozenset[str] = frozenset()  # the arguments that its call got
    uses_config: bool = True
    kept: tuple[Any, ...] = ()  # of its variables


@dataclass(frozen=True, slots=True)
class Stage:
    """A function that `trace` passes a batch through."""

    name: str
    function: Any

    @classmethod
    def of(cls, target: Any, options: TargetOptions) -> Self:
        with separate_signal_handlers():
            name, function = _resolve(target, options, None)
        if not callable(function):
            hint = "A stage is a function that takes the batch."
            raise TargetError(f"{name} cannot be called", hint)
        return cls(name, function)

    @property
    def _is_processor_class(self) -> bool:
        """Whether it is a class whose instances are called with the batch."""
        kind = self.function
        return inspect.isclass(kind) and any("__call__" in vars(base) for base in kind.__mro__)

    @property
    def declared(self) -> _Parameters:
        parameters = list(_parameters(self.function).items())
        if not self._is_processor_class:
            del parameters[:1]  # which takes the batch
        return {n: p for n, p in parameters if p.kind not in _VARIADIC}

    def prepared(self, options: TargetOptions, config: Any) -> Callable[[Any], Any]:
        args = {n: v for n, v in _args(options, config).items() if n in self.declared}
        keywords = _keywords(self.name, self.declared, options, config, args)
        function = self.function
        if self._is_processor_class:
            with user_errors(self.name):
                function, keywords = function(**keywords), {}

        def call(batch: Any) -> Any:
            with user_errors(self.name):
                return function(batch, **keywords)

        return call


@separate_signal_handlers()
def build_target(
    target: Any,
    options: TargetOptions,
    default_name: str | None = None,
    *,
    stage_args: Collection[str] = (),
    keep: Callable[[list[Any]], Iterable[Any]] = lambda _: (),
) -> BuiltTarget:
    """Import and call a target as needed.

    `stage_args` names the `--arg`s that stages take. `keep` picks from a factory's variables.
    """
    if isinstance(target, BuiltTarget):  # by a script
        return replace(target, config=load_config(options))
    config = load_config(options)
    name, found = _resolve(target, options, default_name)
    is_factory = inspect.isroutine(found) or isinstance(found, type | functools.partial)
    parameters = _parameters(found) if is_factory else {}
    declared = {n: p for n, p in parameters.items() if p.kind not in _VARIADIC}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    args = {n: v for n, v in _args(options, config).items() if n in declared or n not in stage_args}
    if not takes_any and (unknown := [n for n in args if n not in declared]):
        takes = listing(list(declared), 40) or "none"
        hint = f"{did_you_mean(unknown[0], declared)}It takes {takes}."
        raise UsageError(f"{name} takes no argument {unknown[0]!r}", hint)
    typed = assignments(options.args, "--arg").values()
    has_reference = any(isinstance(v, RawValue) and v.startswith("@") for v in typed)
    uses_config = has_reference or "config" in {*declared, *stage_args}
    if not is_factory:
        return BuiltTarget(found, config, name, uses_config=uses_config)
    keywords = _keywords(name, declared, options, config, args)
    given = frozenset(keywords)
    by_position = [
        keywords.pop(n, p.default) for n, p in declared.items() if p.kind is p.POSITIONAL_ONLY
    ]
    # A live function is part of the caller's program, and may read that program's arguments.
    is_live = name_of(target) is None
    with user_errors(name) if is_live else calling_target(split_spec(name)[0], name):
        value, variables = call_with_variables(functools.partial(found, *by_position, **keywords))
    return BuiltTarget(value, config, name, given, uses_config, tuple(keep(variables)))


def _resolve(target: Any, options: TargetOptions, default_name: str | None) -> tuple[str, Any]:
    if (spec := name_of(target)) is not None:
        return spec, import_target(spec, options, default_name)
    is_named = inspect.isclass(target) or inspect.isroutine(target)
    return (target if is_named else type(target)).__name__, target


def _parameters(function: Any) -> _Parameters:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # some functions written in C have no signature
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def _args(options: TargetOptions, config: Any) -> dict[str, Any]:
    args = assignments(options.args, "--arg")
    for name, value in args.items():
        if isinstance(value, RawValue) and value.startswith("@"):
            if config is None:
                message = f"--arg {name}={value} needs a config"
                raise UsageError(message, "Name one with --config.")
            args[name] = field(config, value[1:], f"--arg {name}")
        elif isinstance(value, RawValue):
            args[name] = value.literal()
    return args


def _keywords(
    name: str, declared: _Parameters, options: TargetOptions, config: Any, args: dict[str, Any]
) -> dict[str, Any]:
    required = [n for n, parameter in declared.items() if parameter.default is parameter.empty]
    offered = {"config": config, "split": options.split or "train"}
    # Unless these are given, the target's own defaults apply.
    if options.batch_size or "batch_size" in required:
        offered["batch_size"] = options.batch_size or DEFAULT_BATCH_SIZE
    if options.debug or "debug" in required:
        offered["debug"] = bool(options.debug)
    if options.rank:
        offered["rank"], offered["world_size"] = options.rank
    keywords = {n: v for n, v in offered.items() if n in declared and v is not None} | args
    if missing := [n for n in required if n not in keywords]:
        hint = f"Pass {' '.join(_HOW_TO_PASS.get(n, f'--arg {n}=VALUE') for n in missing)}."
        if missing != ["config"]:
            hint += " A VALUE of @a.b is that field of the config, and @ the whole of it."
        raise UsageError(f"{name} needs {listing(missing, 40)}", hint)
    return keywords
