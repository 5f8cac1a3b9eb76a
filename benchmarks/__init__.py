"""Measurements of speed, memory and crash safety. Run them from the checkout; docs/performance.md has the method."""
