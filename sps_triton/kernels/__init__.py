"""The compiled loops: Triton for GPUs, Numba for CPUs, and the table of tensors that both walk.

Nothing is imported here, so that a compiler is loaded only when a step needs it.
"""
