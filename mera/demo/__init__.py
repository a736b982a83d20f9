"""A small help desk, and synthetic traffic from its scripted agent."""
