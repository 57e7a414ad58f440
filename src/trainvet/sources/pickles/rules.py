"""All the rules for calls in a pickle, by the name of the function or class that is called."""

from trainvet.sources.pickles import composite_rules, numpy_rules, python_rules, torch_rules
from trainvet.sources.pickles.converter import Converter
from trainvet.sources.pickles.machine import Session
from trainvet.sources.pickles.storages import StorageFinder

_RULES = python_rules.RULES | numpy_rules.RULES | torch_rules.RULES | composite_rules.RULES


def make_converter(session: Session, find: StorageFinder | None = None) -> Converter:
    return Converter(session, find, _RULES, torch_rules.persistent)
