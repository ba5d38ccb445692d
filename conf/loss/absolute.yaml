_target_: torch.nn.functional.l1_loss
