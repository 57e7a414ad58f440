from typing_extensions import Buffer

class Accumulator:
    def __init__(self, kind: str, table: bytes, instruction_set: str | None = None, /) -> None: ...
    def update(self, buffer: Buffer, /) -> None: ...
    def result(
        self,
    ) -> tuple[int, int, int, int, int, float, float, float, float, float, bytes, int]: ...

def histogram(sample: bytes, least: float, greatest: float, bins: int, /) -> tuple[int, ...]: ...
def instruction_sets() -> tuple[str, ...]: ...
def distance(
    a: Buffer,
    a_kind: str,
    b: Buffer,
    b_kind: str,
    rtol: float,
    atol: float,
    instruction_set: str | None = None,
    /,
) -> tuple[tuple[float, ...], float, bool]: ...
