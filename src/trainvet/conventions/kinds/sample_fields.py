"""The other fields of a sample, beside which a field's kind is guessed."""

from collections.abc import Sequence

from trainvet.conventions import field_roles as names
from trainvet.conventions.field_facts import FieldFacts, Kind, Reading
from trainvet.conventions.image_axes import image_size


class SampleFields:
    """The fields of one sample or batch, with the kinds that have been found so far."""

    def __init__(self, fields: Sequence[FieldFacts], readings: list[Reading]) -> None:
        self.fields, self.readings = fields, readings
        self.words = frozenset().union(*(field.words for field in fields))
        self.has_sound = bool(self.words & (names.AUDIO | names.SPECTROGRAM))
        self.first = next((f for f in fields if f.is_real and f.item_shape), None)

    def of_kind(self, *kinds: Kind) -> list[FieldFacts]:
        return [f for f, r in zip(self.fields, self.readings, strict=True) if r.kind in kinds]

    def is_first(self, field: FieldFacts) -> bool:
        """Whether it is in the place of a tuple's input."""
        return self.first is not None and _slot(field) == _slot(self.first)

    def fits_an_image(self, field: FieldFacts) -> bool:
        sides = field.shape[-2:], field.shape[-3:-1] if field.shape[-1:] == (1,) else ()
        return any(image_size(image.shape) in sides for image in self.of_kind("image", "video"))


def _slot(field: FieldFacts) -> object:
    return next((key for key in field.path if key != names.ANY_ITEM), None)
