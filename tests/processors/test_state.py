import pytest

from spanjoin.processors.model.state import State


def test_quick_assignment_opens_no_frozen_class_and_adds_no_field():
    class Open(State):
        count: int = 0

    class Frozen(Open, frozen=True):
        pass

    state = Open()
    state.count = 1
    assert state == Open(1)
    with pytest.raises(AttributeError):
        state.other = 1
    with pytest.raises(AttributeError):
        Frozen().count = 1
