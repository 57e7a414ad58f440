"""Tokenizers in memory. They are recognised by their methods, and no library is imported."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from trainvet.tokens.tokenizer import ROLES, Codec, Tokenizer
from trainvet.user_code.introspection import names_used_by

_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 4, 2000, 16
_PLAIN = (str, bytes, int, float, type(None), type, ModuleType)


def live_tokenizer(value: Any, origin: str) -> Tokenizer | None:
    """Take one of a known library, a processor that has one, or anything that can decode."""
    if _library_of(value) is None and _library_of(inner := _attributes(value).get("tokenizer")):
        value = inner
    ids = {role: getattr(value, f"{role}_token_id", None) for role in ROLES}
    match _library_of(value):
        case "transformers":
            name = value.name_or_path or type(value).__name__
            template = getattr(value, "chat_template", None)
            return Tokenizer.of(_transformers_codec(value), str(name), origin, ids, template)
        case "tokenizers":
            ids = {"pad": pad_id_of(value)}
            return Tokenizer.of(tokenizers_codec(value), type(value).__name__, origin, ids)
        case "tiktoken":
            return Tokenizer.of(_tiktoken_codec(value), value.name, origin, {})
        case "sentencepiece":
            ids = {role: getattr(value, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
            codec = Codec(value.get_piece_size(), {}, value.id_to_piece, value.decode, value.encode)
            return Tokenizer.of(codec, type(value).__name__, origin, ids)
    plain = _plain_codec(value)
    return plain and Tokenizer.of(plain, type(value).__name__, origin, ids)


def _library_of(value: Any) -> str | None:
    def has(*methods: str) -> bool:
        return all(hasattr(type(value), method) for method in methods)

    if has("convert_ids_to_tokens", "all_special_ids", "__len__"):
        return "transformers"
    if has("convert_ids_to_tokens", "__len__"):
        return "the user's own"  # with the methods of transformers'
    if has("id_to_token", "get_added_tokens_decoder") or has("compile", "add_special_tokens"):
        return "tokenizers"
    if has("decode_single_token_bytes", "n_vocab"):
        return "tiktoken"
    return "sentencepiece" if has("id_to_piece", "get_piece_size") else None


def compiled(core: Any) -> Any:
    """From tokenizers 1.0 on, a Tokenizer has only settings, and its compiled form encodes."""
    return core.compile() if hasattr(core, "compile") else core


def pad_id_of(core: Any) -> int | None:
    padding = getattr(core, "padding", None)  # a dict before tokenizers 1.0
    return padding.get("pad_id") if isinstance(padding, dict) else getattr(padding, "pad_id", None)


def tokenizers_codec(core: Any) -> Codec:
    core = compiled(core)

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        # One text at a time, since a batch would start threads, after which a fork warns.
        encoded = core.encode(text, add_special_tokens=add_special_tokens)
        pairs = zip(encoded.ids, encoded.attention_mask, strict=True)  # it may be set to pad
        return [id for id, is_real in pairs if is_real]

    added = core.added_tokens if hasattr(core, "added_tokens") else core.get_added_tokens_decoder()
    return Codec(
        max(core.get_vocab_size(), max(added, default=0) + 1),
        {id: token.content for id, token in added.items() if token.special},
        core.id_to_token,
        partial(core.decode, skip_special_tokens=False),
        encode,
        encode("", add_special_tokens=True),
    )


def _transformers_codec(value: Any) -> Codec:
    specials = {id: value.convert_ids_to_tokens(id) for id in value.all_special_ids}
    if _library_of(core := getattr(value, "backend_tokenizer", None)) == "tokenizers":
        codec = tokenizers_codec(core)
        return codec._replace(specials={**specials, **codec.specials})
    decode: Any = partial(value.decode, clean_up_tokenization_spaces=False)
    if hasattr(value, "word_delimiter_token"):
        specials.pop(value.word_delimiter_token_id, None)
        decode = partial(_ctc_text, value)
    return Codec(
        len(value),
        specials,
        value.convert_ids_to_tokens,
        decode,
        partial(value.encode, add_special_tokens=False),
        value.encode(""),
    )


def _ctc_text(tokenizer: Any, ids: list[int]) -> str:
    """Join the tokens. Its own decoding is for a model's output, and turns "ll" into "l"."""
    text = "".join(tokenizer.convert_ids_to_tokens(ids))
    return text.replace(tokenizer.word_delimiter_token or " ", " ")


def _plain_codec(value: Any) -> Codec | None:
    """Return a codec for the user's own class, if that has a size and can decode."""
    size = len(value) if hasattr(value, "__len__") else getattr(value, "vocab_size", None)
    token_of, decode = getattr(value, "convert_ids_to_tokens", None), getattr(value, "decode", None)
    if type(size) is not int or isinstance(value, bytes) or not (token_of or decode):
        return None
    decode = decode or (lambda ids: " ".join(map(token_of, ids)))  # type: ignore[arg-type]
    return Codec(size, {}, token_of or (lambda id: decode([id])), decode, lambda _: [])


def _tiktoken_codec(value: Any) -> Codec:
    def token_of(id: int) -> str | None:
        with suppress(KeyError):  # its ids have gaps
            return str(value.decode([id]))
        return None

    specials = {value.encode_single_token(text): text for text in value.special_tokens_set}
    encode = partial(value.encode, allowed_special="all")
    return Codec(value.n_vocab, specials, token_of, value.decode, encode)


def held_tokenizer(holders: Iterable[tuple[str, Any]]) -> Tokenizer | None:
    """Return the tokenizer of the first holder that has any. Each comes after its origin.

    If it has several of different sizes, as for two languages, none is chosen.
    """
    for origin, holder in holders:
        found: dict[int, Tokenizer] = {}
        for value in tokenizers_in(holder):
            with suppress(Exception):  # such as one that is not trained yet
                if tokenizer := live_tokenizer(value, origin):
                    found.setdefault(tokenizer.size, tokenizer)
        if found:
            return found.popitem()[1] if len(found) == 1 else None
    return None


def tokenizers_in(holder: Any) -> Iterator[Any]:
    queue, seen = deque([(holder, 0)]), {id(holder)}
    while queue:
        value, depth = queue.popleft()
        if _library_of(value):
            yield value
        elif depth < _MAX_DEPTH:
            for part in _parts_of(value, is_holder=not depth):
                if not (isinstance(part, _PLAIN) or id(part) in seen or len(seen) > _MAX_OBJECTS):
                    seen.add(id(part))
                    queue.append((part, depth + 1))


def _parts_of(value: Any, is_holder: bool) -> Iterable[Any]:
    """Return what it refers to, without running any of its code."""
    kind = type(value)  # and not `isinstance`, which asks a proxy for its class
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is FunctionType:
        return _used_by(value)
    if kind is partial:
        return value.func, *value.args, *value.keywords.values()
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return list(islice(items, None if is_holder else _MAX_ITEMS))
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return ()
    methods = (getattr(kind, name, None) for name in ("__call__", "__getitem__", "__iter__"))
    return *_attributes(value).values(), *(m for m in methods if type(m) is FunctionType)


def _used_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from map(function.__globals__.get, names_used_by(function.__code__))


def _attributes(value: Any) -> Mapping[str, Any]:
    with suppress(AttributeError, TypeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}
