# @package _global_
# Smoke test: one batch each of training, validation and testing. The scores are meaningless.
epochs: 1
trainer: {limit_train_batches: 1, limit_val_batches: 1, limit_test_batches: 1}
