"""Whether the place where a run has settled is a minimum, and if not, what it is."""
