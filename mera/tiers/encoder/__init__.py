"""The encoder tier: a small text encoder that chooses an answer and copies its values. docs/concepts/encoder.md."""
