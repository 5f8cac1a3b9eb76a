"""Writers of the files and pages that people read."""
