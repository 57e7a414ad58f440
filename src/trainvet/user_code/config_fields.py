"""Read, override and list the fields of any kind of config, by dotted name."""

import dataclasses
import enum
import os
from collections.abc import Iterator
from typing import Any

from trainvet.core.errors import ConfigError
from trainvet.core.text import listing
from trainvet.user_code.importing import did_you_mean
from trainvet.user_code.target_options import RawValue

_MAX_DEPTH = 32


def _has_keys(config: Any) -> bool:
    """Whether it acts as a mapping, as ConfigDict does without being one."""
    return hasattr(type(config), "keys") and hasattr(type(config), "__getitem__")


def keys_of(config: Any) -> list[Any] | None:
    """Return the names of its fields, or None for a value that has none."""
    if _has_keys(config):
        return list(config.keys())
    if isinstance(config, type | enum.Enum | os.PathLike) or callable(config):
        return None
    if dataclasses.is_dataclass(config):
        return [field.name for field in dataclasses.fields(config)]
    if hasattr(config, "_fields"):
        return list(config._fields)
    if not hasattr(config, "__dict__") or hasattr(config, "__len__"):
        return None
    names = dict.fromkeys([*vars(type(config)), *vars(config)])
    return [n for n in names if not n.startswith("_") and not callable(getattr(config, n, None))]


def _get(config: Any, key: Any) -> Any:
    return config[key] if _has_keys(config) or isinstance(key, int) else getattr(config, key)


def _first_key(config: Any, rest: str, whole: str, option: str) -> tuple[Any, str]:
    """Return the key with which `rest` begins, and what follows. A key may contain dots."""
    keys = keys_of(config)
    if keys is None and hasattr(config, "index") and not isinstance(config, str):
        keys = list(range(len(config)))
    named = {str(key): key for key in keys or ()}
    for name in sorted(named, key=len, reverse=True):
        if rest == name or (rest.startswith(name + ".") and rest != name + "."):
            return named[name], rest[len(name) + 1 :]
    parent = whole[: -len(rest)].rstrip(".") or "The config"
    choices = f"has {listing(list(named), 40)}" if named else "has no fields"
    hint = f"{did_you_mean(rest.partition('.')[0], named)}{parent} {choices}."
    raise ConfigError(f"{option}: the config has no field {whole!r}", hint)


def field(config: Any, name: str, option: str) -> Any:
    rest = name
    while rest:
        key, rest = _first_key(config, rest, name, option)
        config = _get(config, key)
    return config


def override_field(config: Any, name: str, value: Any, rest: str | None = None) -> Any:
    """Change one field in place, or in a copy if the config is immutable. Return the config."""
    key, rest = _first_key(config, rest or name, name, "--set")
    old = _get(config, key)
    new = override_field(old, name, value, rest) if rest else _parse_like(old, value, name)
    if new is old:
        return config
    try:
        if isinstance(config, tuple):
            if hasattr(config, "_replace"):
                return config._replace(**{key: new})
            return (*config[:key], new, *config[key + 1 :])
        if _has_keys(config) or isinstance(key, int):
            config[key] = new
        else:
            setattr(config, key, new)
    except dataclasses.FrozenInstanceError:
        return dataclasses.replace(config, **{key: new})
    except Exception as error:  # the config's own rules, such as ConfigDict's types
        message = f"--set {name}: the config refuses it: {str(error).rstrip('.')}"
        raise ConfigError(message, f"It is now {old!r}.") from None
    return config


def _parse_like(old: Any, value: Any, name: str) -> Any:
    """Parse a command-line value as the type of the value that it replaces."""
    if not isinstance(value, RawValue):
        return value
    new = value.literal()
    if isinstance(old, enum.Enum):
        if members := [m for m in type(old) if new in (m.name, m.value)]:
            return members[0]
        hint = f"The choices are {listing([m.name for m in type(old)], 40)}."
        raise ConfigError(f"--set {name}: {new!r} is no {type(old).__name__}", hint)
    if isinstance(old, str | os.PathLike) and value != "None":
        text = new if isinstance(new, str) else str(value)
        return text if isinstance(old, str) else type(old)(text)  # type: ignore[call-arg]
    if isinstance(old, float) and (type(new) is int or new in ("inf", "-inf", "nan")):
        return float(new)
    if type(old) is int and isinstance(new, float) and new.is_integer():
        return int(new)
    if isinstance(old, bool) and new in (0, 1):
        return bool(new)
    if type(old) in (list, tuple) and isinstance(new, list | tuple):
        return type(old)(new)
    is_section = keys_of(old) is not None and not isinstance(new, dict)
    is_mistyped = new == value and isinstance(old, int | float | list | tuple)
    if new is not None and (is_section or is_mistyped or isinstance(old, bool)):
        hint = f"It is now {old!r:.200}. Write a Python literal, in quotes if text is meant."
        raise ConfigError(f"--set {name}: {new!r} is no {type(old).__name__}", hint)
    return new


def flat_fields(config: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted name."""
    for key in keys_of(config) or ():
        try:
            value = _get(config, key)
        except Exception:  # such as OmegaConf's ???, which is to be filled in later
            value = None
        if depth < _MAX_DEPTH and keys_of(value):
            yield from flat_fields(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def missing_fields(config: Any, base: Any) -> list[str]:
    present = {
        ".".join(parts[:end])
        for parts in (name.split(".") for name, _ in flat_fields(config))
        for end in range(1, len(parts) + 1)
    }
    return [name for name, _ in flat_fields(base) if name not in present]
