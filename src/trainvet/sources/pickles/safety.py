"""What torch.load and pickle.load would do with a file. The lists follow torch 2.13."""

import re
from collections.abc import Iterable
from itertools import compress

from trainvet.core.dtypes import DTYPES
from trainvet.core.tree import Group, PickleFacts, Reference
from trainvet.sources.pickles.machine import Session

_ALLOWED = re.compile(
    r"""
    _codecs\.encode | builtins\.(bytearray|complex|set) | collections\.(Counter|OrderedDict)
    | torch\.(Size|Tensor|device|u?int[1-7]|nn\.parameter\.Parameter|serialization\._get_layout)
    | torch\.(cuda\.)?(sparse\.)?[A-Za-z0-9]+(Storage|Tensor) | torch\.storage\.(Unt|T)ypedStorage
    | torch\.per_(tensor|channel)_(affine|symmetric)(_float_qparams)?
    | torch\._tensor\._rebuild_from_type_v2
    | torch\._utils\._rebuild_(
        parameter(_with_state)? | qtensor | tensor(_v[23])? | (sparse|nested)_tensor
        | meta_tensor_no_storage | wrapper_subclass | device_tensor_from_(numpy|cpu_tensor))
    """,
    re.VERBOSE,
)
_TORCH_OPCODES = b"\x80(NRQbc\x81\x88\x89JKM\x8aGUX)\x85\x86\x87t]}\x8faesuqrhj"
_TORCH_FILLABLE_TYPES = ("collections.OrderedDict", "collections.Counter")
_TORCH_BLOCKED_MODULES = ("os", "posix", "nt", "sys")

# Names that run code or reach the system. No list of them can be complete.
_DANGEROUS = re.compile(
    r"""
    (os|posix|nt|sys|subprocess|commands|pty|socket|_socket|shutil|runpy|importlib|ctypes|_ctypes
     |webbrowser|code|pdb|bdb|timeit|cProfile|profile|pip|marshal|urllib|http|requests|httpx
     |ftplib|smtplib|torch\.hub)\..*
    | builtins\.(eval|exec|execfile|compile|open|__import__|breakpoint|globals|locals|apply)(\..*)?
    | (_?pickle|dill(\._dill)?|joblib|torch|torch\.serialization)\.loads?
    | types\.(Code|Function)Type | _?io\.(open|FileIO) | .*\.__(builtins|globals)__.*
    """,
    re.VERBOSE | re.DOTALL,
)
_HARMLESS = ("os.stat_result", "os.terminal_size", "urllib.parse.ParseResult", "http.HTTPStatus")


def is_allowed_by_torch(name: str) -> bool:
    return name.removeprefix("torch.") in DTYPES or _ALLOWED.fullmatch(name) is not None


def pickle_facts(
    session: Session,
    first_uses: dict[str, tuple[Group, int]],
    implied_classes: Iterable[str],
    is_torch_file: bool,
) -> PickleFacts:
    named = [Reference(g.name, g.module, first_uses.get(g.name)) for g in session.names.values()]
    facts = PickleFacts(is_torch_file)
    facts.dangerous = [r for r in named if _DANGEROUS.fullmatch(r.name) and r.name not in _HARMLESS]
    if not is_torch_file:
        return facts
    facts.refused = [reference for reference in named if not is_allowed_by_torch(reference.name)]
    # torch's own error message omits these, and then refuses the file a second time.
    facts.refused += [Reference(name, "numpy.dtypes") for name in implied_classes]
    unfillable = [name for name in session.filled_classes if name not in _TORCH_FILLABLE_TYPES]
    blocked = [r.name for r in facts.refused if r.module in _TORCH_BLOCKED_MODULES]
    if bytes(compress(range(256), session.is_opcode_seen)).translate(None, _TORCH_OPCODES):
        facts.refusal = f"it cannot read this pickle's opcodes (protocol {session.protocol})"
    elif blocked:
        facts.refusal = f"it never allows {blocked[0]}"
    elif unfillable:
        facts.refusal = f"it cannot put items into a {unfillable[0] or 'computed object'}"
    return facts
