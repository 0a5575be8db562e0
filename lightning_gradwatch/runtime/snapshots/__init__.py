"""Copies of state that can be put back. A skip, a replay and a rollback each choose their parts."""
