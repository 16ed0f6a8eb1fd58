"""The limits that keep a damaged or hostile file from taking all memory or time."""

from functools import partial

from vlmpack.options import Count, Options, option

_limit = partial(option, in_recipes=False)


class Limits(Options):
    """Limits"""

    max_image_pixels: Count = _limit(100_000_000, "An image with more pixels is a bad record.")
    max_frame_pixels: Count = _limit(40_000_000, "A video with larger frames is a bad record.")
    max_video_seconds: Count = _limit(6 * 3600, "A longer video is a bad record.", unset="6 hours")
    max_audio_seconds: Count = _limit(6 * 3600, "A longer recording is bad.", unset="6 hours")
    video_timeout: Count = option(60, "The seconds to wait for FFmpeg's decoder.", in_key=False)
    max_record_bytes: Count = _limit(
        256 << 20, "A larger record or image file is a bad record.", unset="256 MiB"
    )
    max_text_bytes: Count = _limit(
        2 << 20, "A sample with more text is bad, unless `overlong` splits it.", unset="2 MiB"
    )
    max_depth: Count = _limit(64, "A record with more levels of JSON is bad.")
    max_unpacked_bytes: Count = _limit(
        256 << 30, "A file that unpacks to more is refused.", unset="256 GiB"
    )
