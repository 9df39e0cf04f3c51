"""The Jinja environment of all pages, which escapes every value."""

import base64
import io
import math
from functools import cache
from typing import TYPE_CHECKING

from markupsafe import Markup
from PIL import Image

from casemate.reports.rendering import formatting

if TYPE_CHECKING:
    from jinja2 import Environment


def render_template(template: str, **values: object) -> str:
    """Render the file `template` with `values` as its context."""
    return get_environment().get_template(template).render(values)


def encode_png(image: Image.Image) -> str:
    """Encode `image` as a base64 PNG for embedding in a page."""
    with io.BytesIO() as file:
        image.save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()


@cache
def get_environment() -> "Environment":
    """Return the shared Jinja environment. Jinja is imported on first use, as it is slow."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("casemate.reports"),
        autoescape=True,
        finalize=_escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(infinity=math.inf)
    environment.filters.update(
        percent=formatting.format_percent,
        interval=formatting.format_interval,
        duplicates=formatting.describe_duplicates,
        counted=formatting.format_count,
        duration=formatting.format_duration,
        budget=formatting.format_distance,
        grouped="{:,}".format,
        number=lambda value: "not finite" if value is None else f"{value:.4g}",
        svg_percent=lambda fraction: f"{100 * fraction:.2f}%",
    )
    return environment


def _escape_value(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return formatting.escape_unprintable(str(value)) if is_text else value
