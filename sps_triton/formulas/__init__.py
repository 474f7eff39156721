"""What rules and directions are written in: plain arithmetic over a few primitives and named records.

As it stands a formula runs on Python floats and torch tensors. A `Dialect` rebuilds it for a compiler.
"""
