"""Alert and dashboard definitions."""
