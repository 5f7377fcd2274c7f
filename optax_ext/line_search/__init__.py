"""Links that choose how far to go along a direction."""
