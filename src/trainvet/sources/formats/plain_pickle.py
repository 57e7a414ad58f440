"""Files from pickle.dump. Several pickles in one file become a list of their objects."""

from trainvet.core.errors import DamagedFileError, TrainvetError, UnsupportedError
from trainvet.core.storage import ByteSource
from trainvet.core.tensor import Absent
from trainvet.core.tree import Document
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.rules import make_converter
from trainvet.sources.scope import Scope
from trainvet.sources.unsupported import unknown_format


def read(file: ByteSource, scope: Scope) -> Document:
    document = Document(None, "pickle", no_checksums="a pickle has none")
    session = Session(scope)
    try:
        value, position, _ = session.load(file)
    except TrainvetError as error:
        # Protocols 0 and 1 have no magic number, so the file may be no pickle at all.
        if type(error) in (DamagedFileError, UnsupportedError) and file.read(0, 1) != b"\x80":
            raise unknown_format(file, scope.formats) from None
        raise
    values = [value]
    while position < file.size:
        try:
            value, position, _ = session.load(file, position)
        except DamagedFileError as error:
            rest = f"the {file.size - position:,} bytes after the last complete pickle"
            document.unreadable.append(Absent.of(error, rest))
            break
        values.append(value)
    converter = make_converter(session)
    document.root = converter.tree(values if len(values) > 1 else values[0])
    converter.add_facts(document, is_torch_file=False)
    if len(values) > 1:
        document.format = f"{len(values):,} pickles in a row"
    return document
