"""A PyAV decoder that returns NumPy arrays. The torchcodec, decord and torchvision stand-ins wrap it."""

from npu_compat.core.extras import INSTALL_VIDEO

try:
    import av
except ImportError as error:
    raise ImportError(
        f"npu_compat decodes video with PyAV, which cannot be imported ({error}): {INSTALL_VIDEO}"
    ) from error

# Without VideoFrame.rotation, clips from phones would come out on their side.
if not hasattr(av.VideoFrame, "rotation"):
    raise ImportError(f"npu_compat needs a newer PyAV than {av.__version__} to decode video: {INSTALL_VIDEO}")

# FFmpeg 4 shipped libavcodec 58, and each release since has added one.
FFMPEG_MAJOR_VERSION = av.library_versions["libavcodec"][0] - 54
