# The same as adam: weight_decay is decoupled with every optimiser.
_target_: torch.optim.AdamW
