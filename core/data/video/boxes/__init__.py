"""The one reader of a tracker's boxes.

`text_file`, `frame_files` and `cvat_xml` each return a `BoxSource`, whose `columns` map roles to
cell indices. `table` parses it, `filters` select the rows, and `numbering` maps them to the video's
frames. `reader` joins these steps.
"""
