import pytest

from greyreid.core import UserError, crop_tracks
from tests.core.data.videos import FRAME_COUNT, read_verified_crops, write_file, write_mot_file


@pytest.fixture
def crop_all(tmp_path):
    """A function that crops one track in every frame, and returns the frame indices and times."""

    def crop_video(video, error=None, frame_count=FRAME_COUNT, **options):
        boxes = write_mot_file(tmp_path / "boxes.txt", {7: range(1, frame_count + 1)})
        arguments = write_file(tmp_path / "video", video), boxes, "door", tmp_path / "site"
        options |= {"per_track": FRAME_COUNT, "frame_stride": 1}
        if error:
            with pytest.raises(UserError, match=error):
                crop_tracks(*arguments, **options)
        else:
            crop_tracks(*arguments, **options)
        rows, indices = read_verified_crops(tmp_path / "site")
        return indices.tolist(), rows.times.astype(float)

    return crop_video
