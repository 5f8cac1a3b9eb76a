"""The base of every class that a snapshot stores."""

from typing import Any

from msgspec import Struct, StructMeta


class PlainlyAssigned(StructMeta):
    """For structs with `gc=False`. Assigning a field takes a third of the time, as CPython can then specialise it.

    It does so only for `object`'s own setter, and msgspec gives each class another, which merely calls that.
    """

    def __init__(cls, *args: Any, **options: Any) -> None:
        super().__init__(*args)
        for name in () if cls.__struct_config__.frozen else ("__setattr__", "__delattr__"):
            setattr(cls, name, getattr(object, name))


class State(Struct, metaclass=PlainlyAssigned, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """Its fields' names, types and defaults are a stored format: a change needs a new version of the snapshot.

    State is a tree, so it needs no garbage collector.
    """


class Value(Struct, omit_defaults=True, forbid_unknown_fields=True, frozen=True, gc=False):
    """A part of the state that never changes, and so may be shared."""
