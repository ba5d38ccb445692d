"""Training small runs of equal shapes as one batched network. The core never imports this."""
