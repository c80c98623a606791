"""The trainer, with its loop, its data and its log. Optimizers are in `ferrule.optim`."""
