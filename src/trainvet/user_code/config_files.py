"""Read YAML, JSON and TOML configs."""

import json
import os
import re
import tomllib
from collections.abc import Callable
from typing import Any

from trainvet.core.errors import ConfigError, ExternalError, NotFoundError, errors_in
from trainvet.user_code.target_options import COMMIT_HASH

# YAML 1.1 wants a dot and a signed exponent, so PyYAML alone reads 1e-4 as text.
_EXPONENT = re.compile(rf"(?!{COMMIT_HASH}$)[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)[eE][-+]?\d+$")


class DottedDict(dict[Any, Any]):
    """A dict whose keys are attributes too, since the user's code may expect either."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the config has no field {name!r}") from None

    __setattr__ = dict.__setitem__


def _read_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))
    Loader.add_constructor(  # what yaml.dump writes for a tuple
        "tag:yaml.org,2002:python/tuple",
        lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
    )
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.context or ''} {error.problem}{line}".strip()) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


# A file without content gives None, except in TOML, which defines it as an empty table.
_READERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".yaml": ("YAML", _read_yaml),
    ".yml": ("YAML", _read_yaml),
    ".json": ("JSON", lambda text: json.loads(text) if text.strip() else None),
    ".toml": ("TOML", tomllib.loads),
}


def is_data_file(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _READERS


def read_file(path: str) -> DottedDict:
    language, read = _READERS[os.path.splitext(path)[1].lower()]
    with errors_in(path):
        try:
            config = _with_attributes(read(_text(path)))
        except (ValueError, RecursionError) as error:
            problem = "it nests without end" if isinstance(error, RecursionError) else error
            message = f"it is not valid {language}: {problem}"
            raise ConfigError(message, "Fix the syntax error.") from None
        if not isinstance(config, DottedDict):
            held = "nothing" if config is None else f"a {type(config).__name__}"
            raise ConfigError(f"it holds {held}", "A config maps names to values.")
    return config


def _text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else ExternalError
        raise kind(f"it cannot be read: {error.strerror}", "Check the path.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8", "Save it as UTF-8.") from None


def _with_attributes(value: Any) -> Any:
    """Make each dict a DottedDict. This copies YAML's aliases, so an override changes only one."""
    if isinstance(value, dict):
        return DottedDict({key: _with_attributes(item) for key, item in value.items()})
    return [_with_attributes(item) for item in value] if isinstance(value, list) else value
