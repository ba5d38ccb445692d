randaugment:
  _target_: torchvision.transforms.v2.RandAugment
  num_ops: 2    # operations per image
  magnitude: 9  # from 0 to 30
