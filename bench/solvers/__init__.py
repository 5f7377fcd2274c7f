"""Each library behind one interface."""
