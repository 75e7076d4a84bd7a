"""From image files and arrays to 8-bit RGB: readers, bands, no-data, stretch and augmentation."""
