"""Replay, and the decision to admit a state."""
