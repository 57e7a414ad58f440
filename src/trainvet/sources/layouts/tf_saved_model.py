"""A TensorFlow SavedModel folder, which is recognised only to say that it cannot be read."""

from trainvet.core.tree import Document
from trainvet.sources.layouts.layout import Folder, Layout
from trainvet.sources.unsupported import TENSORFLOW_HINT, not_read


def _refuse(folder: Folder) -> Document:
    raise not_read("a TensorFlow SavedModel", TENSORFLOW_HINT, folder.path)


LAYOUT = Layout(lambda folder: "saved_model.pb" in folder.names, _refuse, lambda folder: False)
