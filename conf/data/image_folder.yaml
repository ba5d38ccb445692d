# Your own images, in root/CLASS/ or root/{train,val,test}/CLASS/, or listed in a label file.
_target_: reglab.data.image_folder.image_folder
root: null   # the directory
size: auto   # the side length to resize and crop to, or [height, width]; auto is 32, or follows pretrained weights
channels: 3  # 3 is colour, 1 is greyscale
subdirectories: null  # classes: the first level holds the classes, even if their subdirectories match

# For labels in a table. Each is detected if it is null.
labels: null        # the file, relative to root; {train:FILE,test:FILE}; or true to ignore class directories
image_column: null  # the column with the file names, paths or IDs
target: null        # the column to predict, or a list of them
columns: null       # the target's type, such as {label:category}
missing: null       # additional markers of a missing label
sheet: null         # the sheet to read, in a workbook with several tables
encoding: null      # the text encoding, if it is not UTF-8, UTF-16 or Windows-1252
