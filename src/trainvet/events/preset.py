"""What a folder's collections and columns are called, and which rows are kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from trainvet.core.text import count
from trainvet.events import inputs
from trainvet.events.collection import Collection, check_column_name


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Column names and cuts for event folders, which store neither.

    >>> Preset(columns={"hits": ["pt", "eta", "phi"]}, points="hits").cuts
    {}

    Args:
        columns: The column names of each collection.
        optional: Columns that may be absent from the end of a table.
        cuts: By collection, a function that returns the mask of an event's rows to keep.
        points, centers: The default collections for labels. `points` is also the one augmented.
    """

    columns: Mapping[str, Sequence[str]]
    optional: Sequence[str] = ()
    cuts: Mapping[str, Callable[[Collection], Tensor]] = field(default_factory=dict)
    points: str = "pfcands"
    centers: str = "matrix_element_gen_particles"

    def __post_init__(self) -> None:
        for collection, names in self.columns.items():
            if isinstance(names, str) or not names or len(set(names)) < len(names):
                raise inputs.bad(
                    f"the columns of {collection} are {names!r}", "Pass a list of distinct names."
                )
            for name in names:
                check_column_name(name)
        if "origin" in self.columns.get(self.points, ()):
            raise inputs.bad(
                f"a column of {self.points} cannot be called 'origin', which a dataset adds to "
                "its points",
                "Give the stored column another name.",
            )
        if isinstance(self.optional, str):
            raise inputs.bad(f"optional is {self.optional!r}", "Pass a list of names.")
        for collection, cut in self.cuts.items():
            if not callable(cut):
                hint = "Pass a function that takes a Collection and gives one bool per row."
                raise inputs.bad(f"the cut on {collection} is {cut!r}", hint)
            if collection not in self.columns:  # or a misspelt cut would be silently ignored
                raise inputs.missing("collection to cut called", collection, self.columns)


def resolve_preset(preset: Preset | None) -> Preset:
    """Return the preset, or for None the default one without its cuts."""
    if preset is None:
        return replace(DEFAULT_PRESET, cuts={})
    if not isinstance(preset, Preset):
        raise inputs.bad(f"preset is {preset!r}", "Pass a Preset, or None for no cuts.")
    return preset


def column_names(preset: Preset, collection: str, width: int | None) -> list[str]:
    """Return the names for a table of this width, or the required ones if the width is None."""
    if collection not in preset.columns:
        return [f"column_{index}" for index in range(width or 1)]
    names = list(preset.columns[collection])
    required = len(names)
    while required > 1 and names[required - 1] in preset.optional:
        required -= 1
    if width is None or required <= width <= len(names):
        return names[: width or required]
    listed = ", ".join([*names[:required], *(f"optionally {name}" for name in names[required:])])
    needed = f"{required} to {len(names)}" if required < len(names) else required
    raise inputs.bad(
        f"{collection} has {count(width, 'column')}, and needs {needed}: {listed}",
        "For other columns, pass a Preset that names them.",
    )


def _is_visible(particles: Collection) -> Tensor:
    pid = particles.pid.abs()
    is_known = (pid < 10_000) & ((pid < 50) | (pid > 60))
    return (particles.pt > 0.5) & (particles.eta.abs() < 2.4) & is_known


def _is_hard(jets: Collection) -> Tensor:
    return jets.pt >= 100


_JET = ("pt", "eta", "phi", "mass")
_PARTICLE = (*_JET, "charge", "pid", "jet_index", "status")
_CUT = ("pfcands", "final_parton_level_particles", "final_gen_particles")
_UNCUT = ("matrix_element_gen_particles", "special_pfcands", "offline_pfcands")

DEFAULT_PRESET = Preset(
    columns={
        **dict.fromkeys((*_CUT, *_UNCUT), _PARTICLE),
        **dict.fromkeys(("jets", "fatjets", "genjets"), _JET),
        "MET": ("pt", "phi", "scouting_trig", "offline_trig", "veto_trig"),
    },
    optional=("status",),
    cuts={**dict.fromkeys(_CUT, _is_visible), "genjets": _is_hard},
)
