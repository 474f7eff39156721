"""The ways to reduce and update tensors, and the plan that gives each tensor to one of them."""
