"""How well the optimizers train: the task suite, the convex rates and the distillation experiment."""
