"""What stable-baselines3 saves: a zip of torch files, and a JSON member with the rest.

A value that JSON cannot hold is stored as a pickle in base64, beside a readable description.
"""

import base64
import re
from contextlib import suppress

from trainvet.core.errors import TrainvetError
from trainvet.core.storage import Memory
from trainvet.core.text import count
from trainvet.core.tree import Blob, Document, Fields, Node, PickleFacts, Symbol
from trainvet.sources.pickles import safety
from trainvet.sources.pickles.machine import Session
from trainvet.sources.scope import Scope

_PICKLED = ":serialized:"
# Healthy files hold these, since a learning rate schedule is pickled as a function.
_EXPECTED_NAMES = ("types.CodeType", "types.FunctionType")


def is_agent(members: Fields) -> bool:
    data = members.get("data")
    return isinstance(data, Fields) and "num_timesteps" in data and "policy_class" in data


def arrange_tree(document: Document, members: Fields, scope: Scope) -> None:
    """Rearrange the tree to have `step` and `config` keys, as other checkpoints do."""
    data, config, session = members["data"], Fields("dict"), Session(scope)
    pickles = 0
    for key, node in data.entries():
        if isinstance(node, Fields) and _PICKLED in node:
            pickles += 1
            _collect_names(node[_PICKLED], session)
            node = _readable_description(node)
        if key != "num_timesteps":
            config.add(key, node)
    root = Fields("archive")
    root.add("step", data["num_timesteps"])
    for name, node in members.entries():
        if name != "data":
            root.add(str(name).removesuffix(".pth"), node)
    root.add("config", config)
    document.root, document.format = root, "stable-baselines3 zip"
    facts = document.pickle = document.pickle or PickleFacts(is_torch_file=False)
    dangerous = safety.pickle_facts(session, {}, (), is_torch_file=False).dangerous
    facts.dangerous += [used for used in dangerous if used.name not in _EXPECTED_NAMES]
    if pickles:
        document.unread.append(f"{count(pickles, 'setting')} that it keeps as pickles")


def _collect_names(encoded: object, session: Session) -> None:
    """Record the names in a pickle, even a corrupt one: loading would run its valid start."""
    try:
        with suppress(ValueError):
            session.load(Memory(base64.b64decode(str(encoded))))
    except TrainvetError as error:
        if error.is_fatal:
            raise


def _readable_description(entry: Fields) -> Node:
    kind = re.sub(r"<class '(.*)'>", r"\1", str(entry.get(":type:", "object"))[:200])
    described = Fields(kind, "object")
    for key, node in entry.entries():
        is_code = isinstance(node, Blob) or (isinstance(node, str) and node.startswith("<"))
        if not (str(key).startswith((":", "__")) or (is_code and "__module__" in entry)):
            described.add(key, node)
    return described if len(described) else Symbol(f"<{kind}>")
