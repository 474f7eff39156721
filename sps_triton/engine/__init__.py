"""The step itself: its losses, its scalars, its health, and what is saved of it."""
