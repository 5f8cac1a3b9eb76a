"""One thin module for each command. Heavy libraries are imported only when a command runs."""
