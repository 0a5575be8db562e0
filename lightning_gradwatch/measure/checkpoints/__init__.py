"""Reads the tensors of a stored checkpoint without running its code, and says which are suspect."""
