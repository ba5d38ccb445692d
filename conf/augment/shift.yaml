# A crop that shifts an image by one pixel at most, which suits an MLP.
defaults:
  - crop
  - _self_

crop: {padding: 1}
