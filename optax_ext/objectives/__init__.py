"""Losses that can also give their residuals."""
