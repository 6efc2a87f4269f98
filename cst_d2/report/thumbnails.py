"""Small pictures as text, so that evidence.json and the report hold them without other files."""

import base64
import io

from PIL import Image


def as_base64_jpeg(picture: Image.Image) -> str:
    """Returns `picture` as a JPEG in Base64. Its colours have full resolution, so that thin boxes keep theirs."""
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
