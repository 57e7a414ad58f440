"""Without a DataLoader, a trial's batch goes into the model's arguments and the variables."""

from typing import Any

from torch import Tensor

from trainvet.loop.events import Forward, Op
from trainvet.loop.frames import users_frames
from trainvet.loop.incidents.batches import rebuilt
from trainvet.loop.replaying.batches.data_rows import DataRows, draws_rows, places_of
from trainvet.loop.replaying.batches.fields import fields_of
from trainvet.loop.tracing.operation import HUGE


def has_made_again(inputs: dict[str, Any], forward: Forward) -> bool:
    """Whether the script has made the incident's batch itself, but perhaps for its bad values."""
    pairs = _pairs(inputs, forward)
    then = fields_of({name: value for name, _, value in pairs})
    now = fields_of({name: own for name, own, _ in pairs})
    if then.keys() != now.keys() or any(then[name].shape != now[name].shape for name in then):
        return False
    both = [(values.double(), now[name].detach().cpu().double()) for name, values in then.items()]
    sound = [(old[ok], new[ok]) for old, new in both if (ok := old.abs() < HUGE).any()]
    # A fix such as an eps changes the other values a little.
    return bool(sound) and all(old.allclose(new, 1e-3, 1e-4) for old, new in sound)


def _pairs(inputs: dict[str, Any], forward: Forward) -> list[tuple[str, Any, Any]]:
    """Return the name, the script's value and the trial's, of each argument and variable."""
    scopes = [scope for frame in users_frames() for scope in (frame.f_locals, frame.f_globals)]
    live: dict[Any, Any] = dict(enumerate(forward.args)) | forward.kwargs
    pairs = [(f"argument {k}", live.get(k), value) for k, value in inputs["arguments"].items()]
    for name, value in inputs["variables"].items():
        pairs.append((name, next((s[name] for s in scopes if name in s), None), value))
    return pairs


class Variables:
    """Swaps the memory of the script's tensors, so that a dataset behind a view is unchanged."""

    def __init__(self, data: DataRows) -> None:
        self._data = data
        self._own: dict[Tensor, Tensor] = {}

    def put_in(self, inputs: dict[str, Any], forward: Forward) -> dict[str, Tensor]:
        """Return the changed tensors, by name. Other values stay, as they may be a fix."""
        changed = {}
        for name, own, value in _pairs(inputs, forward):
            if not fields_of(own):
                continue
            new = rebuilt(value, own)
            if isinstance(own, list) and len(own) != len(new):
                own[:] = new
            new_fields = fields_of(new)
            for path, tensor in fields_of(own).items():
                if (other := new_fields.get(path)) is not None and other.dtype == tensor.dtype:
                    self._own.setdefault(tensor, tensor.data)
                    tensor.data = other.detach()
                    changed[f"{name}.{path}".rstrip(".")] = tensor
        return changed

    def draw_alike(self, op: Op, result: Any) -> bool:
        """Give targets that are drawn after the call, as by `Y[i : i + 8]`, the trial's rows."""
        if not (self._own and draws_rows(op, result)):
            return False
        source, index = op.args
        if source in self._own or (isinstance(index, Tensor) and index in self._own):
            return False
        for tensor, own in self._own.items():
            data = self._data.drawn_from.get(tensor, ())
            if tensor.ndim > 1 and len(own) == len(result) < len(source) == len(data):
                places = [places_of(row, data) for row in tensor.detach()]
                if all(places):
                    result.data = source[[found[0] for found in places]]
                    return True
        return False

    def put_back(self) -> None:
        for tensor, own in self._own.items():
            tensor.data = own
        self._own = {}
