"""The causes of bad values that no operator of this step has made."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from trainvet.findings import Origin
from trainvet.loop.recording.recorder import Recorder
from trainvet.loop.tracing.cause import Cause, Kind
from trainvet.loop.tracing.operation import bad_input_value, floats_of


class Sources:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._unused = WeakKeyDictionary[torch.UntypedStorage, tuple[str, float]]()
        self._of_fields = WeakKeyDictionary[torch.UntypedStorage, Cause]()
        self.huge_input: Cause | None = None
        self.escaped: Cause | None = None  # of the last bad value that Python or NumPy has read

    @property
    def has_unused_fields(self) -> bool:
        return bool(self._unused)

    def add_fields(self, fields: Mapping[str, Tensor]) -> None:
        for name, field in fields.items():
            value, storage = bad_input_value(field), _storage(field)
            if value is not None and storage is not None:
                self._unused[storage] = name, value

    def note_use(self, values: Tensor, origin: Origin) -> Cause | None:
        """Return the cause, if this is a field of the batch that holds a bad value."""
        if found := self._unused.pop(storage := values.untyped_storage(), None):
            name, value = found
            origin = origin._replace(phase="input")
            cause = Cause(origin=origin, kind="input", value=value, name=name)
            self._of_fields[storage] = cause
            if math.isfinite(value):
                self.huge_input = self.huge_input or cause
        return self._of_fields.get(storage)

    def cause_of_number(self, value: float, origin: Origin, kernel: str) -> Cause:
        if self.escaped and (math.isnan(value) or value == self.escaped.value):
            return self.escaped
        kind: Kind = "outside" if math.isnan(value) else "mask"
        return Cause(origin=origin, kind=kind, value=value, kernel=kernel)

    def cause_of_tensor(self, values: Tensor, bad: Tensor, origin: Origin, kernel: str) -> Cause:
        """Return the cause of a tensor's unlabelled bad values, of which `bad` is a copy."""
        storage = values.untyped_storage()
        if field := self._of_fields.get(storage):
            return field
        cause = Cause(origin=origin, kind="outside", value=float(bad.max()), kernel=kernel)
        held = ((name, t) for name, t in self._state() if _storage(t) is storage)
        name, tensor = next(held, (None, None))
        if cause.value == -math.inf and not isinstance(tensor, nn.Parameter):
            return replace(cause, kind="mask", name=name)
        return replace(cause, kind="state", name=name) if name else self.escaped or cause

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        parts = self._recorder.parts
        yield from ((parts.parameter_name(p), p) for p in parts.parameters)
        modules = [m for model in parts.models for m in model.modules()]
        for module in [*modules, *self._recorder.modules]:
            prefix = parts.module_name(module)
            prefix = type(module).__name__ if prefix is None else prefix
            yield from module.named_buffers(prefix, recurse=False)


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    values = None if nn.parameter.is_lazy(tensor) else floats_of(tensor)
    return None if values is None else values.untyped_storage()
