"""Finding the weights and the optimizer states in a tree, by their structure."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import attrgetter

from trainvet.conventions import checkpoint_keys
from trainvet.conventions.frameworks import keras
from trainvet.conventions.layer_names import NamePatterns
from trainvet.conventions.name_words import path_words, vocabulary
from trainvet.core import limits
from trainvet.core.paths import is_within, key_text
from trainvet.core.tensor import Tensor
from trainvet.core.tensor_data.strided import Strided
from trainvet.core.tree import Document, Fields, Items, Key, Node, Path
from trainvet.core.walk import Visit

_MAX_NAMED_OPTIMIZERS = 32
_HOLDERS = ("_parameters", "_buffers")  # a pickled module's attributes that hold its tensors
_COPY_WORDS = vocabulary("best ema swa avg averaged shadow teacher target")
_NOT_MODEL_WORDS = _COPY_WORDS | {"criterion", "loss"}
_LEAF = (
    r"(\w+_)?(weight|bias)(_\w+)?|running_(mean|var)|num_batches_tracked|gamma|beta|kernel|lora_\w+"
)
_PARAMETER_NAME = re.compile(rf"(.*\.)?({_LEAF})", re.DOTALL)
_BARE_LAYER = re.compile(
    r"weight|bias|running_(mean|var)|num_batches_tracked|(weight|bias)_[ih]h\w*"
)
RUNNING_STATISTIC = re.compile(r"(.*\.)?running_(mean|var)", re.DOTALL)
# Weights that always have several axes, and the buffer into which FSDP flattens them.
_MATRIX_NAME = (
    r"(?:_proj|c_attn|c_fc|qkv|dense|embed_tokens|word_embeddings|lm_head|lora_[AB](?:\.\w+)?)"
    r"\.weight\Z|flat_param\Z"
)
_ROOT_UNIT = ("embed_tokens.weight", "word_embeddings.weight", "wte.weight", "lm_head.weight")
# A state dict does not say which entries are buffers. These names nearly always are.
_BUFFER_NAME = re.compile(
    r"""(.*\.)?(running_(mean|var)|num_batches_tracked|position_ids|inv_freq|masked_bias|\w*mask
    |relative_position_index|(min|max)_val|(observer|fake_quant)_enabled|n_averaged
    |vera_[AB]|randlora_[AB]|final_logits_bias|e_score_correction_bias|layer_scalar|(input|output)_(min|max)
    |codebook\.(inited|initialized|embed(_avg|_sum)?|cluster_(size|usage)))""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(eq=False)
class Weights:
    """A state dict, or a pickled module with its tensors under their state dict names."""

    path: Path
    node: Fields
    tensors: dict[str, Tensor]
    # None for a plain state dict, where the names tell.
    stated_paths: dict[str, Path] | None = None
    stated_buffers: set[str] | None = None

    @cached_property
    def patterns(self) -> NamePatterns:
        return NamePatterns(self.tensors)

    @cached_property
    def paths(self) -> dict[str, Path]:
        return self.stated_paths or {name: (*self.path, name) for name in self.tensors}

    @cached_property
    def buffers(self) -> set[str]:
        if self.stated_buffers is not None:
            return self.stated_buffers
        biases = self.where(lambda name: name.endswith(("attn.bias", "attention.bias")))
        causal_masks = [name for name, tensor in biases.items() if len(tensor.shape) == 4]
        return {*causal_masks, *self.where(lambda name: _BUFFER_NAME.fullmatch(name[-200:]))}

    def where(self, test: Callable[[str], object]) -> dict[str, Tensor]:
        """Return the tensors whose name passes a test that does not depend on layer numbers."""
        return {name: self.tensors[name] for name in self.patterns.where(test)}

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The tensors that `model.parameters()` would yield: no buffers, and tied ones once."""
        return without(self.tensors, self.buffers.union(_repeated(self.tensors)))

    def moved_to(self, path: Path) -> "Weights":
        """Return these weights under another path that leads to the same container."""
        own = self.stated_paths or {}
        paths = {name: path + inner[len(self.path) :] for name, inner in own.items()}
        return Weights(path, self.node, self.tensors, paths, self.stated_buffers)

    @property
    def is_ungathered(self) -> bool:
        return bool(self.ungathered)

    @cached_property
    def ungathered(self) -> list[str]:
        """The tensors that are empty or flattened, as one rank of a sharded model has them.

        Small ones, such as those of norms, may stay whole on each rank.
        """
        flat = {name: t for name, t in self.tensors.items() if len(t.shape) == 1}
        empty = [name for name, tensor in flat.items() if not tensor.shape[0]]
        shaped = (n for n, t in self.tensors.items() if len(t.shape) > 1 and n.endswith("weight"))
        matrices = sum(1 for _ in islice(shaped, len(flat) + 2))  # more would change nothing
        if empty and sum(name.endswith("weight") for name in empty) > matrices:
            return empty
        if matrices > 1 and not empty:  # FSDP's root unit may be flat among gathered layers
            return [name for name in flat if name.endswith(_ROOT_UNIT)]
        flattened = NamePatterns(flat).where(lambda name: re.search(_MATRIX_NAME, name[-200:]))
        if any(not flat[name].size for name in flattened):
            return list(dict.fromkeys(empty + flattened))
        return flattened if len(flattened) > matrices else []


def without(tensors: dict[str, Tensor], names: Set[str]) -> dict[str, Tensor]:
    """Return the other tensors. If that is all of them, it is the same dict."""
    if tensors.keys().isdisjoint(names):
        return tensors
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def _repeated(tensors: dict[str, Tensor]) -> Iterator[str]:
    """Yield the name of each tensor that is the same view of the same memory as an earlier one."""
    owners = [t.data.storage if type(t.data) is Strided else t.identity for t in tensors.values()]
    if len(set(owners)) == len(owners):
        return
    uses, first = Counter(owners), dict[Hashable, str]()
    for (name, tensor), owner in zip(tensors.items(), owners, strict=True):
        if uses[owner] > 1 and first.setdefault(tensor.identity, name) != name:
            yield name


@dataclass(eq=False)
class Optimizer:
    path: Path
    node: Fields
    groups: list[Fields]
    state: Fields
    models: list[Weights] = field(default_factory=list)  # the models that it may belong to

    @cached_property
    def parameter_names(self) -> dict[str, str]:
        """The name of each state's parameter, by the repr of its key, where that is certain."""
        return _parameter_names(self, self.models)

    def states(self) -> Iterator[tuple[Key, Fields]]:
        return ((key, node) for key, node in self.state.entries() if isinstance(node, Fields))


@dataclass
class Structure:
    weights: list[Weights]  # the model itself first, then copies such as an EMA or the best
    optimizers: list[Optimizer]
    model_paths: Sequence[Path] = ()  # where a folder's layout keeps the models
    copy_paths: Sequence[Path] = ()  # of copies that are not named as such

    def optimizer_at(self, path: Path) -> Optimizer | None:
        """Return the optimizer in whose per-parameter state this path lies."""
        for optimizer in self.optimizers if "state" in path else ():
            if is_within(path, (*optimizer.path, "state")):
                return optimizer
        return None

    def parameter_at(self, path: Path) -> str | None:
        """Return the parameter that the optimizer state at `path` belongs to, if it is known."""
        optimizer = self.optimizer_at(path)
        key = path[len(optimizer.path) + 1 :][:1] if optimizer else ()
        return optimizer.parameter_names.get(repr(key[0])) if optimizer and key else None

    @cached_property
    def models(self) -> list[Weights]:
        """The weights being trained: one set, or several as in a GAN, but no copies."""
        stated = [w for w in self.weights if any(is_within(w.path, p) for p in self.model_paths)]
        every = stated if self.model_paths else self.weights
        originals = [w for w in every if not path_words(w.path) & _NOT_MODEL_WORDS]
        originals = [w for w in originals if w.path not in self.copy_paths] or every[:1]
        # Lightning keeps whole modules among its settings, and some files one set under two keys.
        depth = min((len(weights.path) for weights in originals), default=0)
        outermost = [weights for weights in originals if len(weights.path) == depth]
        if len(outermost) < 2:
            return outermost
        distinct = {tuple(t.identity for t in w.tensors.values()): w for w in outermost[::-1]}
        kept = set(distinct.values())
        return [weights for weights in outermost if weights in kept]


def find_structure(
    root: Node, visits: Iterable[Visit], document: Document | None = None
) -> Structure:
    models, copies = (document.model_paths or [], document.copy_paths) if document else ([], [])
    copies = copies + [path for path, _ in checkpoint_keys.find(root, "weights_copy")]
    named = [*models, *(path for path, _ in checkpoint_keys.find(root, "weights")), *copies]
    structure = Structure([], [], models, copies)
    by_container: dict[int, Weights] = {}
    keras_models = keras.find_models(root)
    enclosing: Path | None = None
    for path, node, same_as in visits:
        if not isinstance(node, Fields) or (enclosing is not None and is_within(path, enclosing)):
            continue
        if same_as is not None:
            if first := by_container.get(id(node)):
                structure.weights.append(first.moved_to(path))
        elif optimizer := _as_optimizer(path, node):
            structure.optimizers.append(optimizer)
            enclosing = path
        elif model := keras_models.get(id(node)):
            # Its groups are no state dicts: they have no extra entries and no parameter groups.
            empty = Fields("dict")
            structure.weights.append(Weights(model.path, empty, model.tensors, model.paths, set()))
            structure.optimizers += [Optimizer(at, empty, [], empty) for at in model.optimizers]
            enclosing = path
        elif weights := _as_module(path, node) or _as_state_dict(path, node, path in named):
            structure.weights.append(by_container.setdefault(id(node), weights))
            # Weights at the top may have an optimizer beside them.
            enclosing = path if path or is_pickled_module(node) else None
    structure.weights.sort(
        key=lambda w: (_is_copy(w), named.index(w.path) if w.path in named else len(named))
    )
    for optimizer in structure.optimizers[:_MAX_NAMED_OPTIMIZERS]:
        optimizer.models = structure.weights[:_MAX_NAMED_OPTIMIZERS]
    return structure


def _is_copy(weights: Weights) -> bool:
    return bool(path_words(weights.path) & _COPY_WORDS)


def _as_state_dict(path: Path, node: Fields, is_named: bool) -> Weights | None:
    tensors = {k: v for k, v in node.entries() if isinstance(k, str) and isinstance(v, Tensor)}
    if not tensors or 2 * len(tensors) < len(node):
        return None
    is_module = any(map(attrgetter("is_parameter"), tensors.values()))
    # A batch can have a `weight` too, but not a dotted one, and not only such keys.
    if not (
        is_module
        or (is_named and node.kind == "mapping")
        or any("." in name and _PARAMETER_NAME.fullmatch(name[-200:]) for name in tensors)
        or all(_BARE_LAYER.fullmatch(name) for name in tensors)
    ):
        return None
    if is_module and node.kind == "object":
        buffers = {name for name, tensor in tensors.items() if not tensor.is_parameter}
        return Weights(path, node, tensors, stated_buffers=buffers)
    return Weights(path, node, tensors)


def is_pickled_module(node: Node) -> bool:
    return isinstance(node, Fields) and node.kind == "object" and "_modules" in node.names


def state_dict_name(path: Path) -> str | None:
    """Return `fc.weight` for a pickled module's `_modules/fc/_parameters/weight`, or else None."""
    *modules, holder = path[::2] or ("",)
    if len(path) % 2 or holder not in _HOLDERS or modules.count("_modules") < len(modules):
        return None
    return ".".join(map(key_text, path[1::2]))


def _as_module(path: Path, node: Fields) -> Weights | None:
    if not is_pickled_module(node):
        return None
    tensors: dict[str, Tensor] = {}
    paths: dict[str, Path] = {}
    buffers: set[str] = set()
    seen: set[int] = set()
    stack: list[tuple[Path, Node]] = [((), node)]
    while stack:
        inner, module = stack.pop()
        if not isinstance(module, Fields) or id(module) in seen:
            continue
        limits.DEPTH.check(len(path) + len(inner))
        seen.add(id(module))
        for part in _HOLDERS:
            for key, tensor in _entries(module, part):
                name = state_dict_name((*inner, part, key))
                if isinstance(tensor, Tensor) and name is not None:
                    tensors[name], paths[name] = tensor, (*path, *inner, part, key)
                    if part == "_buffers":
                        buffers.add(name)
        children = _entries(module, "_modules")[::-1]
        stack += [((*inner, "_modules", key), child) for key, child in children]
    return Weights(path, node, tensors, paths, buffers) if tensors else None


def _entries(node: Fields, key: str) -> list[tuple[Key, Node]]:
    inner = node.get(key)
    return list(inner.entries()) if isinstance(inner, Fields) else []


def _as_optimizer(path: Path, node: Fields) -> Optimizer | None:
    if "param_groups" not in node.names:
        return None
    state, groups = node.get("state"), node["param_groups"]
    if not (isinstance(state, Fields) and isinstance(groups, Items)):
        return None
    return Optimizer(path, node, [g for g in groups.nodes if isinstance(g, Fields)], state)


def group_members(group: Fields, key: str = "params") -> list[Node]:
    listed = group.get(key)
    return list(listed.nodes) if isinstance(listed, Items) else []


def _parameter_names(optimizer: Optimizer, models: list[Weights]) -> dict[str, str]:
    """Match states to parameters by saved names, by their order, or else by their shapes."""
    keys = [repr(key) for group in optimizer.groups for key in group_members(group)]
    names = [name for group in optimizer.groups for name in group_members(group, "param_names")]
    if names and len(names) == len(keys):
        return dict(zip(keys, map(str, names), strict=True))
    if any(isinstance(key, str) and not key.isdecimal() for key in optimizer.state.names):
        return {repr(key): key for key in optimizer.state.names if isinstance(key, str)}
    shapes = {repr(key): shape for key, state in optimizer.states() if (shape := _shape_of(state))}
    # One group with every parameter of a model, each of the right shape, is model.parameters().
    orders = set()
    for parameters in (model.parameters for model in models):
        if len(optimizer.groups) == 1 and len(parameters) == len(keys):
            pairs = zip(keys, parameters.values(), strict=True)
            if all(shapes.get(key, p.shape) == p.shape for key, p in pairs):
                orders.add(tuple(parameters))
    if len(orders) == 1 and shapes:
        return dict(zip(keys, orders.pop(), strict=True))
    return _names_by_shape(shapes, [model for model in models if not _is_copy(model)] or models)


def _names_by_shape(shapes: dict[str, tuple[int, ...]], models: list[Weights]) -> dict[str, str]:
    """Match a state to a parameter if no other state and no other parameter has that shape."""
    holders: dict[str, list[str]] = {}
    for model in models:
        for name, tensor in model.parameters.items():
            holders.setdefault(str(tensor.shape), []).append(name)
    states = Counter(map(str, shapes.values()))
    matches = {key: holders.get(str(s), []) for key, s in shapes.items() if states[str(s)] == 1}
    return {key: names[0] for key, names in matches.items() if len(names) == 1}


def _shape_of(state: Fields) -> tuple[int, ...] | None:
    """Return the parameter's shape, if all the per-element state agrees on one."""
    tensors = (t for key, t in state.entries() if isinstance(t, Tensor) and key != "step")
    shapes = [tensor.shape for tensor in tensors if tensor.shape]
    return shapes[0] if shapes and shapes.count(shapes[0]) == len(shapes) else None
