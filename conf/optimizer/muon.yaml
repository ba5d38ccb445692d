# Muon for the hidden matrices, and AdamW for the other parameters.
_target_: reglab.optim.muon.MuonWithAdamW
adjust_lr_fn: match_rms_adamw  # scales Muon's updates to the size of AdamW's, so one lr suits both
