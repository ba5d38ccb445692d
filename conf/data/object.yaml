# A Dataset or a LightningDataModule that was passed in Python, as reglab.train(data=...).
_target_: reglab.data.objects.load_object
root: null  # its pickle in the cache
