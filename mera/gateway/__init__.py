"""The HTTP service that stands between an agent and its teacher."""
