"""Jacobians and damped solves. Nothing here knows how damping is chosen."""
