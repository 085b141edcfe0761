"""Reads images and videos. Only a caller in Python may name a path; nothing here fetches a URL."""

import base64
import io
import os
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from sglang_repro.protocol import MAX_FRAMES, Visual, require_integer

MAX_FILE_BYTES = 2**30
DEFAULT_FRAMES = 8
MAX_PIXELS = 50_000_000
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Not playlists or scripts, which would have FFmpeg open whatever they name.
VIDEO_FORMATS = "mov,matroska,avi,gif,mpegts"
# About how many pixels of a video are decoded in the time of one of an image.
VIDEO_DISCOUNT = 16

Charge = Callable[[int], None]
"""Called with the pixels of each image or frame that is decoded. It may raise, to stop the work."""


def _free(pixels: int) -> None:
    pass


def read_image(source: Any, *, allow_paths: bool = True, charge: Charge = _free) -> Visual:
    """From bytes, a data URL, a PIL image or a path."""
    if isinstance(source, Visual):
        return source
    if isinstance(source, Image.Image):
        return Visual((_png(_upright_rgb(source)),))
    name, data = _content(source, allow_paths)
    decode(data, name, charge)
    return Visual((data,))


def read_video(source: Any, frames: int, *, allow_paths: bool = True, charge: Charge = _free) -> Visual:
    """Evenly spaced frames of a file, or of a list of images."""
    require_integer("num_frames", frames, 1)
    if frames > MAX_FRAMES:
        raise ValueError(f"num_frames must be at most {MAX_FRAMES}, not {frames}")
    if isinstance(source, Visual):
        return source
    if isinstance(source, list | tuple):
        chosen = [source[at] for at in _spread(len(source), frames)]
        files = tuple(read_image(one, allow_paths=allow_paths, charge=charge).frames[0] for one in chosen)
    else:
        files = tuple(map(_png, _video_frames(*_content(source, allow_paths), frames, charge)))
    return Visual(files, is_video=True)


class VisualReader:
    """Serves one call, and reads only once an image or video that several of its prompts share."""

    def __init__(self, allow_paths: bool, charge: Charge = _free) -> None:
        self._options: dict[str, Any] = {"allow_paths": allow_paths, "charge": charge}
        self._read: dict[Hashable, Visual] = {}

    def read(self, images: list[Any], videos: list[Any]) -> tuple[Visual, ...]:
        """One prompt's images and videos. A video given as a list of frames keeps them all."""
        counts = [len(video) if isinstance(video, list | tuple) else DEFAULT_FRAMES for video in videos]
        if len(images) + sum(counts) > MAX_FRAMES:
            raise ValueError(f"a prompt takes at most {MAX_FRAMES} images and frames")
        return (
            *(self._once(read_image, image) for image in images),
            *(self._once(read_video, *video) for video in zip(videos, counts, strict=True)),
        )

    def _once(self, read: Callable[..., Visual], source: Any, *frames: int) -> Visual:
        key = (read, source if isinstance(source, str | bytes) else id(source))
        if key not in self._read:
            self._read[key] = read(source, *frames, **self._options)
        return self._read[key]


def decode(data: bytes, name: str = "the image", charge: Charge = _free) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        _require_size(image.width, image.height)
        charge(image.width * image.height)
        return _upright_rgb(image)
    except UnidentifiedImageError:
        raise ValueError(f"{name} is none of {', '.join(IMAGE_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {name}: {error}") from None


def wire_fields(visuals: Sequence[Visual]) -> dict[str, Any]:
    """The fields in which our server's native routes take images and videos."""
    images = [data_url(visual.frames[0]) for visual in visuals if not visual.is_video]
    videos = [list(map(data_url, visual.frames)) for visual in visuals if visual.is_video]
    return {"image_data": images or None, "video_data": videos or None}


def data_url(frame: bytes) -> str:
    kind = Image.open(io.BytesIO(frame), formats=IMAGE_FORMATS).get_format_mimetype()
    return f"data:{kind};base64,{base64.b64encode(frame).decode()}"


def _content(source: Any, allow_paths: bool) -> tuple[str, bytes]:
    if isinstance(source, bytes | bytearray):
        return "the data", bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"an image or video must be bytes, a data URL or a path, not {type(source).__name__}"
        )
    text = os.fspath(source)
    if allow_paths and not text.startswith("data:") and "://" not in text:
        path = Path(text).expanduser()
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
            return str(path), path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read {text[:200]}: {error.strerror}") from None
    try:
        encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
        data = base64.b64decode("".join(encoded.split()), validate=True)
        return "the data (no path or URL is opened)", data
    except ValueError:
        refused = "URL" if allow_paths else "path or URL"
        raise ValueError(f"no {refused} is opened: send the image or video as a base64 data URL") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as its EXIF says, and over white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Sixteen bits of grey, which a plain conversion would clip.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _require_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels; the limit is {MAX_PIXELS:,}")


def _spread(available: int, wanted: int) -> list[int]:
    """The indexes of evenly spaced frames: the middle one of each equal part."""
    if not available:
        raise ValueError("the video has no frames")
    count = min(available, wanted)
    return [(2 * part + 1) * available // (2 * count) for part in range(count)]


def _video_frames(name: str, data: bytes, wanted: int, charge: Charge) -> list[Image.Image]:
    import av  # Slow to import, and not needed for images.
    from av.video.reformatter import VideoReformatter

    def opened() -> Any:
        return av.open(
            io.BytesIO(data), options={"format_whitelist": VIDEO_FORMATS, "protocol_whitelist": "none"}
        )

    try:
        with opened() as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            _require_size(container.streams.video[0].width, container.streams.video[0].height)
            # Counted, since a file's own count is often missing or wrong.
            chosen = _spread(sum(bool(p.size) and not p.is_discard for p in container.demux(video=0)), wanted)
        with opened() as container:
            images = []
            for at, frame in zip(range(chosen[-1] + 1), container.decode(video=0), strict=False):
                charge(frame.width * frame.height // (1 if at in chosen else VIDEO_DISCOUNT))
                if at in chosen:
                    # PyAV's own reformatter keeps threads for good, and a later fork hangs on them.
                    in_rgb = VideoReformatter().reformat(frame, format="rgb24")
                    images.append(Image.fromarray(in_rgb.to_ndarray()).rotate(frame.rotation, expand=True))
            return images
    except (av.FFmpegError, ValueError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise ValueError(f"cannot read {name} as an MP4, WebM, AVI, GIF or MPEG-TS video: {reason}") from None
