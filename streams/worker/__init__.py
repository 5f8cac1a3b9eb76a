"""The Faust application and its checkpoints."""
