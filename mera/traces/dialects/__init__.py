"""Every provider's and framework's spelling of a call, converted to OpenAI chat form.

A tracing tool stores whatever its user's SDK sent, so any format may hold any dialect. They are told apart by shape.
"""
