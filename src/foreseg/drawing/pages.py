"""Self-contained HTML pages, with their images embedded as data URIs."""

import base64
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from foreseg.data.mask_files import encode
from foreseg.data.sample import RgbImage
from foreseg.runtime.files import write_file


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
_templates.filters["picture"] = _jpeg_uri
_templates.filters["tile"] = lambda picture: _data_uri(Image.fromarray(picture), "webp", quality=80)
_templates.filters["exact_picture"] = lambda picture: _data_uri(Image.fromarray(picture), "png")


def write_page(path: Path, template_name: str, /, **values: object) -> None:
    write_file(path, render_page(template_name, **values))


def render_page(template_name: str, /, **values: object) -> bytes:
    """Fill a template that extends `base.html`.

    Three filters embed a `RgbImage`: `picture` as a downscaled JPEG, `tile` as a compact WebP for
    thumbnails, and `exact_picture` as a lossless PNG.
    """
    page = _templates.get_template(template_name).render(values)
    return page.encode(errors="backslashreplace")  # a file name need not be Unicode
