"""Resizing and augmentation, on the host and on the device."""
