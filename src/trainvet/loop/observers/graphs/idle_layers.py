"""The layers that take no part in the loss, and why one may be healthy all the same."""

import ast
import dis
import inspect
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn

from trainvet.loop.frames import Site, is_users_class
from trainvet.loop.source.syntax import lines_of, nodes_in

Excuse = Literal["library", "chosen", "template", "branch", "later"]

_BY_KEY = (nn.ModuleDict, nn.ParameterDict)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ParameterList, *_BY_KEY)
# nn.TransformerEncoder and nn.TransformerDecoder train copies of the layer that they are given.
_TEMPLATES = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_COUNTING = (ast.Gt, ast.GtE, ast.Lt, ast.LtE, ast.Mod)


class IdleLayer(NamedTuple):
    """A parameter, or the largest module in which no parameter has a gradient."""

    part: nn.Module | Tensor
    parent: nn.Module
    owner: nn.Module  # the nearest module around it that is more than a container
    attribute: str  # of the owner
    script: str  # the user's file that steps the optimizer

    @property
    def definition(self) -> Site | None:
        """The user's line that assigns it."""
        module = self.part if isinstance(self.part, nn.Module) else self.parent
        if assignments := list(self._assignments()):
            own = (found for found in assignments if is_users_class(found[0]))
            return next((Site(file, line, module) for _, file, line in own), None)
        # Set from outside, as `model.classifier = ...` on a model whose head is called `fc`.
        setter = re.compile(rf"\.{re.escape(self.attribute)}\s*=[^=]")
        sites = (site for site, text in lines_of([self.script]) if setter.search(text))
        return next((site._replace(module=module) for site in sites), None)

    def excuse(
        self, was_called: bool, sometimes: set[int], choosers: set[nn.Module]
    ) -> Excuse | None:
        """Return why it may rightly have no gradient, or None.

        Args:
            sometimes: The ids of parameters that have had a gradient in only some steps.
            choosers: Modules that look at values, and so may choose which layers run.
        """
        if self._is_from_library():
            return "library"
        if was_called:
            return None
        if isinstance(self.part, _TEMPLATES) and self.parent is self.owner:
            return "template"
        is_chosen = (
            isinstance(self.parent, _BY_KEY)
            or "expert" in self.attribute
            or self.owner in choosers
            or not sometimes.isdisjoint(_ids(self.owner))
        )
        if is_chosen:
            return "chosen"
        return "branch" if self.parent is self.owner and self._waits_for_a_count() else None

    def _waits_for_a_count(self) -> bool:
        """Whether it is used under a condition such as `if epoch >= 10` or `if random() < p`."""
        files = {self.script, *(file for _, file, _ in self._assignments())}
        return any(
            isinstance(node, ast.Attribute) and node.attr == self.attribute
            for file in files
            for branch in nodes_in(file, ast.If, ast.IfExp)
            if any(isinstance(part, _COUNTING) for part in ast.walk(branch.test))
            for node in ast.walk(branch)
        )

    def _is_from_library(self) -> bool:
        """Such as a pretrained model's pooler or head, also in a subclass of that model."""
        kind = type(self.owner)
        if self.attribute == "pooler" or not all(is_users_class(a[0]) for a in self._assignments()):
            return True
        return not (is_users_class(kind) or kind in _CONTAINERS or self.definition)

    def _assignments(self) -> Iterator[tuple[type, str, int]]:
        """Yield each class whose `__init__` sets the attribute, with the file and line."""
        for base in type(self.owner).__mro__:
            code = getattr(inspect.unwrap(vars(base).get("__init__", base)), "__code__", None)
            for step in dis.get_instructions(code) if code else ():
                is_it = step.opname == "STORE_ATTR" and step.argval == self.attribute
                if is_it and code and step.positions and step.positions.lineno:
                    yield base, code.co_filename, step.positions.lineno


def idle_layers(models: list[nn.Module], idle: set[int], script: str) -> dict[int, IdleLayer]:
    """Return the layer of each of these parameters, by its id, unless all of its model is idle."""
    in_use = (model for model in models if not _ids(model) <= idle)
    layers = (layer for model in in_use for layer in _layers_in(model, idle, script))
    return {key: layer for layer in layers for key in _ids(layer.part)}


def _layers_in(
    module: nn.Module, idle: set[int], script: str, around: IdleLayer | None = None
) -> Iterator[IdleLayer]:
    parts: list[tuple[str, nn.Module | Tensor]] = [*module.named_parameters(recurse=False)]
    for name, part in (*parts, *module.named_children()):
        if around and type(module) in _CONTAINERS:
            layer = around._replace(part=part, parent=module)
        else:
            layer = IdleLayer(part, module, module, name, script)
        if (own := _ids(part)) and own <= idle:
            yield layer
        elif own & idle and isinstance(part, nn.Module):
            yield from _layers_in(part, idle, script, layer)


def _ids(part: nn.Module | Tensor) -> set[int]:
    parameters = [part] if isinstance(part, Tensor) else part.parameters()
    return {id(parameter) for parameter in parameters if parameter.requires_grad}
