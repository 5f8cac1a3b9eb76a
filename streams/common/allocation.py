"""Memory management for a command that makes and drops rows by the ten thousand."""

import gc

_LARGEST_REUSED_BYTES = 8 * 2**20


def expect_many_rows() -> None:
    """It changes the whole process, so it is for commands and not for the library."""
    gc.set_threshold(50_000)  # rows form no cycles, so at its default pace the collector searches in vain
    # glibc hands memory back to the kernel once twice the largest block that was ever freed is unused (mallopt(3)).
    # Without this block, whose pages are never touched, `ship` spends a tenth of its time fetching that memory again.
    bytes(_LARGEST_REUSED_BYTES)
