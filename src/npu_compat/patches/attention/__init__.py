"""torch's own attention functions, on the engine. docs/attention.md describes the routes.

The patches that apply when torch is imported load the engine only at the first call that needs it.
"""
