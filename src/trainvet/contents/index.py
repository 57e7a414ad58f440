"""What a source's index says, before any tensor is read."""

from trainvet.conventions.checkpoint_structure import find_structure
from trainvet.core.tensor import Tensor
from trainvet.core.tree import Document, Path
from trainvet.core.walk import Visit, walk


class FileIndex:
    """Every node of a document, and its weights and optimizers among them."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.root = document.root
        self.visits = list(walk(self.root))
        self.structure = find_structure(self.root, self.visits)
        self.tensors = tensors_among(self.visits)


def tensors_among(visits: list[Visit]) -> list[tuple[Path, Tensor]]:
    return [(visit.path, visit.node) for visit in visits if isinstance(visit.node, Tensor)]
