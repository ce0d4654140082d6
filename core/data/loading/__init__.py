"""Loads images as uint8 batches on the device.

`source` defines `ImageSource`, which serves batches by index, and selects the decoder. `dali` and
`pillow` are the two decoders.
"""
