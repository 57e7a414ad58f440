"""Reading a saved tokenizer, without running any code of its folder."""

import json
import os
from pathlib import Path
from typing import Any

from trainvet.core.errors import DamagedFileError, MissingPackageError, NotFoundError, errors_in
from trainvet.tokens.live import compiled, live_tokenizer, pad_id_of, tokenizers_codec
from trainvet.tokens.tokenizer import GIVEN, ROLES, Tokenizer

_FILE = "tokenizer.json"
_VOCABULARIES = ("vocab.*", "*.model", "*.spm")
_SAVE = 'AutoTokenizer.from_pretrained(NAME).save_pretrained("tokenizer")'


def read_tokenizer(given: str) -> Tokenizer:
    """Read a folder, or the tokenizer.json in one."""
    path = Path(os.path.expanduser(given))
    file = path / _FILE if path.is_dir() else path
    if not file.is_file():
        if path.is_dir() and any(any(path.glob(pattern)) for pattern in _VOCABULARIES):
            return _read_with_transformers(path, given)
        message = f"the folder has no {_FILE}" if path.is_dir() else "there is no such folder"
        hint = f"Nothing is downloaded. Save the tokenizer first, with {_SAVE}."
        raise NotFoundError(message, hint, given)
    (core, pad_id), folder = _read_core(file), file.parent
    config = _json_in(folder / "special_tokens_map.json")
    config |= _json_in(folder / "tokenizer_config.json")
    model = _json_in(folder / "config.json")
    ids = {}
    for role in ROLES:
        token = config.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        is_named = isinstance(token, str) and token.isprintable()
        ids[role] = core.token_to_id(token) if is_named else model.get(f"{role}_token_id")
    if ids["pad"] is None:
        ids["pad"] = pad_id
    template = _text_in(folder / "chat_template.jinja") or config.get("chat_template")
    template = template or _json_in(folder / "chat_template.json").get("chat_template")
    return Tokenizer.of(tokenizers_codec(core), given, GIVEN, ids, template)


def _read_with_transformers(folder: Path, given: str) -> Tokenizer:
    """Read a folder that has only a vocabulary, which needs its class from transformers."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        message = f"a tokenizer without {_FILE} needs the package transformers"
        raise MissingPackageError(message, "pip install transformers") from None
    try:
        live = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        tokenizer = live_tokenizer(live, GIVEN)
    except Exception as error:  # each class fails in its own way
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        hint = "Save it again with `save_pretrained`, or in Python pass the tokenizer itself."
        if any(folder.glob("*.model")):
            hint = f"A .model file needs the packages sentencepiece and protobuf. {hint}"
        raise DamagedFileError(f"transformers cannot load it: {reason}", hint, given) from None
    assert tokenizer is not None
    return tokenizer


def _read_core(file: Path) -> tuple[Any, int | None]:
    """Return the library's tokenizer, which truncates nothing, and the id that it pads with."""
    try:
        import tokenizers
    except ImportError:
        message = "--tokenizer needs the package tokenizers"
        raise MissingPackageError(message, "pip install tokenizers") from None
    text = _text_in(file)
    try:
        core: Any = tokenizers.Tokenizer.from_str(text)
        if hasattr(core, "no_truncation"):  # before tokenizers 1.0
            core.no_truncation()
        else:
            core.truncation = None
        return compiled(core), pad_id_of(core)
    except Exception as error:  # it raises no narrower class
        hint = f"Name the folder with {_FILE}. If that is it, save it again or update tokenizers."
        raise DamagedFileError(f"it is no valid tokenizer: {error}", hint, str(file)) from None


def _text_in(file: Path) -> str:
    with errors_in(str(file)):
        return file.read_text("utf-8", "replace") if file.is_file() else ""


def _json_in(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(_text_in(file) or "{}")
    except (ValueError, RecursionError) as error:
        hint = "Save the tokenizer again."
        raise DamagedFileError(f"it is no valid JSON: {error}", hint, str(file)) from None
    return value if isinstance(value, dict) else {}
