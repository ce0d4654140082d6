"""Extracts crops from a video, at the boxes of a tracker.

`cropping` reads the tracker's output with `boxes`, filters them with `selection`, and extracts
them from the `frames` of a `video_file` or an `image_directory`. A video's frames are numbered by
its `timeline`, and read by `decoding`. `clips` finds a video's record in the crop directory.
"""
