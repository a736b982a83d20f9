"""Distil a team of agents into one model that works alone (Chain-of-Agents). See docs/concepts/chain.md."""
