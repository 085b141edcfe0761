"""One self-contained HTML page. Every text is escaped, and the page loads and runs nothing."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from sglang_repro.analysis.markup.markdown import printable

TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
  img { max-width: 100% }
  section { overflow-x: auto }
  table { border-collapse: collapse; font-size: 13px }
  th, td { border-bottom: 1px solid #ddd; padding: .3rem .6rem; text-align: left; vertical-align: top }
  td { white-space: pre-wrap }
</style>
<h1>{{ title }}</h1>
{% for section in sections %}
<section>
  <h2>{{ section.title }}</h2>
  {% if section.text %}<p>{{ section.text }}</p>{% endif %}
  {% if section.png %}<img alt="{{ section.title }}" src="{{ picture(section.png) }}">{% endif %}
  {% if section.rows %}
  <table>
    <tr>{% for name in section.rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
    {% for row in section.rows %}<tr>{% for cell in row.values() %}<td>{{ cell }}</td>{% endfor %}</tr>
    {% endfor %}
  </table>
  {% endif %}
</section>
{% endfor %}
</html>
"""


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    png: bytes | None = None
    rows: Sequence[dict[str, str]] = ()


def render_page(title: str, sections: Sequence[Section]) -> str:
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(TEMPLATE)
    return printable(template.render(title=title, sections=sections, picture=_data_url))


def as_png(figure: Figure) -> bytes:
    """With a palette, which suits a chart's few colours and takes a third of the bytes."""
    full, small = io.BytesIO(), io.BytesIO()
    figure.savefig(full, format="png", dpi=max(110, figure.dpi))
    Image.open(full).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(small, "png")
    return small.getvalue()


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
