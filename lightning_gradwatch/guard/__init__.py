"""Checks of the gradients and of the state, and the policy that turns their numbers into a verdict."""
