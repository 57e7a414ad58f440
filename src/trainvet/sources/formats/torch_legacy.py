"""The torch.save format before torch 1.6."""

from trainvet.core.storage import ByteSource
from trainvet.core.tree import Document
from trainvet.sources.bounds import FILE_CUT_OFF
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.rules import make_converter
from trainvet.sources.pickles.storages import parse_legacy
from trainvet.sources.scope import Scope


def read(file: ByteSource, scope: Scope) -> Document:
    session = Session(scope)
    value, find, end = parse_legacy(file, session)
    converter = make_converter(session, find)
    document = Document(converter.tree(value), "torch legacy")
    document.no_checksums = "the legacy torch format has none"
    if end < file.size:
        document.unread.append(f"{file.size - end:,} bytes follow the first saved object")
    elif end > file.size:
        document.missing.append(FILE_CUT_OFF)
    converter.add_facts(document, is_torch_file=True)
    return document
