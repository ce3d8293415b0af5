"""OpenCV, with the way out for servers on which it cannot load."""

try:
    import cv2
except ImportError as error:
    raise ImportError(
        f"Atari preprocessing needs OpenCV, which could not load: {error}. Install its system libraries "
        "(`apt-get install libgl1 libglib2.0-0`), or swap it for the build that needs none "
        "(`pip uninstall -y opencv-python opencv-python-headless`, then `pip install opencv-python-headless`)."
    ) from error

__all__ = ["cv2"]
