"""Self-contained HTML pages, with their images embedded as data URIs."""

import base64
import os
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from foreseg.data.mask_files import encode
from foreseg.data.sample import RgbImage
from foreseg.runtime.outputs import is_stream
from foreseg.runtime.paths import without_folders


def _jpeg_uri(picture: RgbImage, longest_side: int = 640) -> str:
    image = Image.fromarray(picture)
    image.thumbnail((longest_side, longest_side))
    return _data_uri(image, "jpeg", quality=85, subsampling=0)


def _data_uri(image: Image.Image, kind: str, **options: object) -> str:
    return f"data:image/{kind};base64," + base64.b64encode(encode(image, kind, **options)).decode()


_templates = Environment(
    loader=PackageLoader("foreseg.drawing"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["without_folders"] = without_folders
_templates.filters["picture"] = _jpeg_uri
_templates.filters["tile"] = lambda picture: _data_uri(Image.fromarray(picture), "webp", quality=80)
_templates.filters["exact_picture"] = lambda picture: _data_uri(Image.fromarray(picture), "png")


def page_path(out: str | os.PathLike[str], name: str) -> Path:
    """`out` if it is an HTML file, a pipe or a terminal, and otherwise `name` in that folder."""
    path = Path(out)
    return path if path.suffix.lower() in (".html", ".htm") or is_stream(path) else path / name


def render_page(template_name: str, /, **values: object) -> bytes:
    """Fill a template that extends `base.html`.

    Three filters embed a `RgbImage`: `picture` as a downscaled JPEG, `tile` as a compact WebP for
    thumbnails, and `exact_picture` as a lossless PNG. `without_folders` hides local paths.
    """
    page = _templates.get_template(template_name).render(values)
    return page.encode(errors="backslashreplace")  # a file name need not be Unicode
