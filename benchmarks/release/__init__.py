"""Today's source beside a release: how fast each is, and where their results differ."""
