import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright runs, no other test can start an event loop."""
    with chromium() as running:
        yield running
