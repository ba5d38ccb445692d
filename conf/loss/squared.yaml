_target_: torch.nn.functional.mse_loss
