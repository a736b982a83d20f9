"""A state, and the cascade that answers with it."""
