"""Writers of checkpoints in every family and format, each by its own tools, with what those tools compute."""
