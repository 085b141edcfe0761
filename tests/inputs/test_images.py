import subprocess
import sys

import pytest
from PIL import Image

from sglang_repro.inputs import images as files
from sglang_repro.inputs.images import data_url, decode, read_image, read_video
from tests.support.vision import noise, saved, write_video

CLEAN = noise(0)
GREY = CLEAN.convert("L")


def turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(CLEAN.rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), Image.new("RGB", (4, 4), "white")),
        (saved(GREY), GREY.convert("RGB")),
        (saved(GREY.convert("I").point(lambda value: value * 257).convert("I;16")), GREY.convert("RGB")),
        (saved(CLEAN.convert("P"), "GIF"), CLEAN.convert("P").convert("RGB")),
        (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
        (turned_by_exif(), CLEAN),
    ],
    ids=["RGBA", "transparent", "grey", "16 bits", "palette", "CMYK", "EXIF"],
)
def test_images_as_people_save_them_read_as_a_viewer_shows_them(tmp_path, content, shown):
    (tmp_path / "photo.jpg").write_bytes(content)
    for source in (tmp_path / "photo.jpg", content, data_url(content), Image.open(tmp_path / "photo.jpg")):
        image = decode(read_image(source).frames[0])
        assert (image.size, image.tobytes()) == (shown.size, shown.tobytes())


@pytest.mark.parametrize(("content", "cause"), [(saved(CLEAN)[:200], "truncated"), (b"words", "none of PNG")])
def test_a_broken_image_is_named(tmp_path, content, cause):
    (tmp_path / "photo.png").write_bytes(content)
    with pytest.raises(ValueError, match=rf"photo\.png.*{cause}"):
        read_image(tmp_path / "photo.png")


def test_limits(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "MAX_PIXELS", 1000)
    with pytest.raises(ValueError, match="40 by 30 pixels"):
        read_image(saved(CLEAN))
    with pytest.raises(ValueError, match="64 by 48 pixels"):
        read_video(write_video(tmp_path / "a.mp4", [0]), 1)
    with pytest.raises(ValueError, match="at most 64"):
        read_video(tmp_path / "a.mp4", 65)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.webm", "vp9"), ("a.avi", "mpeg4")])
def test_a_videos_frames_are_evenly_spaced(tmp_path, name, codec):
    path = write_video(tmp_path / name, range(0, 240, 10), codec)
    greys = [decode(frame).getpixel((9, 9))[0] for frame in read_video(path, 4).frames]
    assert greys == pytest.approx([30, 90, 150, 210], abs=4)
    assert len(read_video(path, 64).frames) == 24


def test_a_broken_video_is_named(tmp_path):
    (tmp_path / "a.mp4").write_bytes(write_video(tmp_path / "b.mp4", range(9)).read_bytes()[:300])
    with pytest.raises(ValueError, match=r"a\.mp4 as an MP4"):
        read_video(tmp_path / "a.mp4", 2)


def test_reading_a_video_leaves_no_thread_for_a_fork_to_hang_on(tmp_path):
    write_video(tmp_path / "a.mp4", range(9))
    script = (
        "import psutil, sys; from sglang_repro.inputs.images import read_video; import av, numpy;"
        "before = psutil.Process().num_threads(); read_video(sys.argv[1], 2);"
        "sys.exit(psutil.Process().num_threads() - before)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.mp4"], check=True, timeout=60)
