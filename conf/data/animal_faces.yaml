# Faces of cats, dogs and wild animals (AFHQ, CC BY-NC 4.0). Its val directory is the test set.
_target_: reglab.data.animal_faces.animal_faces
root: null   # an extracted copy, with train/ and val/; null downloads one
size: auto   # the side length to resize and crop to, or [height, width]; auto is 32, or follows pretrained weights
channels: 3  # 3 is colour, 1 is greyscale
normalize: symmetric
adapt: false  # as in the tutorials
