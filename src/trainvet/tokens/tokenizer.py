"""What is known of a tokenizer, whichever library it is from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from trainvet.tokens.chat_turns import ChatTurns, chat_turns

GIVEN = "option"
ROLES = ("bos", "eos", "pad", "mask", "unk")
# For a tokenizer that does not say which of its special tokens has which role.
_USUAL_NAMES = {
    "bos": ("<s>", "<bos>", "[bos]", "<sos>", "[sos]", "<|begin_of_text|>", "[cls]"),
    "eos": ("</s>", "<eos>", "[eos]", "<|end_of_text|>", "<|endoftext|>"),
    "pad": ("<pad>", "[pad]", "<|pad|>"),
    "mask": ("<mask>", "[mask]"),
    "unk": ("<unk>", "[unk]"),
}


class Codec(NamedTuple):
    """A library's tokenizer behind one interface. Neither function adds or drops special tokens."""

    size: int
    specials: Mapping[int, str]
    token_of: Callable[[int], str | None]
    decode: Callable[[list[int]], str]
    encode: Callable[[str], list[int]]
    added: Sequence[int] = ()  # the tokens that it puts around every text, if asked to


@dataclass(frozen=True, slots=True)
class Tokenizer:
    """A tokenizer's size and special tokens. A pickled copy has no codec, and cannot decode."""

    name: str
    origin: str  # GIVEN, or what holds it: "collator", "dataset" or "script"
    size: int
    bos: int | None = None
    eos: int | None = None
    pad: int | None = None
    mask: int | None = None
    unk: int | None = None
    prepends_bos: bool = False
    appends_eos: bool = False
    turns: ChatTurns | None = None
    specials: Mapping[int, str] = field(default_factory=dict, repr=False, compare=False)
    codec: Codec | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls, codec: Codec, name: str, origin: str, ids: Mapping[str, Any], template: Any = None
    ) -> Self:
        """Build one from a codec. `ids` has the special tokens that it declares, by role."""
        by_name = {text.lower(): id for id, text in codec.specials.items()}
        roles: dict[str, Any] = {}
        for role in ROLES:
            usual = (by_name[text] for text in _USUAL_NAMES[role] if text in by_name)
            declared = ids.get(role)
            is_valid = type(declared) is int and 0 <= declared < codec.size
            roles[role] = declared if is_valid else next(usual, None)
        names = {role: codec.token_of(id) or "" for role, id in roles.items() if id is not None}
        specials = {**codec.specials, **{roles[role]: text for role, text in names.items()}}
        return cls(
            name,
            origin,
            codec.size,
            **roles,
            prepends_bos=roles["bos"] in codec.added[:1],
            appends_eos=roles["eos"] in codec.added[-1:],
            turns=chat_turns(template, names, specials, codec.encode),
            specials=specials,
            codec=codec,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        plain = replace(self, codec=None)
        return type(self), tuple(getattr(plain, name) for name in self.__dataclass_fields__)

    @property
    def stops(self) -> tuple[int, ...]:
        """The tokens at which generation stops. A chat may have its own for the end of a turn."""
        ids = self.eos, self.turns.end if self.turns else None
        return tuple(dict.fromkeys(id for id in ids if id is not None))

    @property
    def own_pad(self) -> int | None:
        """The pad token, if that has no other use."""
        return None if self.pad in (*self.stops, self.bos, self.unk) else self.pad

    def has(self, id: int) -> bool:
        return bool(self.codec and 0 <= id < self.size and self.codec.token_of(id) is not None)

    def token(self, id: int) -> str:
        """Return the token as the vocabulary spells it, or else its id."""
        ordinary = self.codec and self.has(id) and self.codec.token_of(id)
        return self.specials.get(id) or ordinary or str(id)

    def decode(self, ids: list[int]) -> str:
        """Return the text, without the ids that the tokenizer does not have."""
        return self.codec.decode(list(filter(self.has, ids))) if self.codec else ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "origin": self.origin,
            "size": self.size,
            **{role: getattr(self, role) for role in ("bos", "eos", "pad")},
            "has_chat_template": self.turns is not None,
        }
