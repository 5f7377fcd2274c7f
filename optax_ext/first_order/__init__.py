"""Rules that use only gradients, and at most the loss."""
