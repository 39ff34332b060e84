"""A comparison as one self-contained page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from requant.analysis.compare import Comparison
from requant.analysis.diagnosis import SOUND_DB
from requant.analysis.report import plots
from requant.support import wording as units
from requant.version import __version__


def render_report(comparison: Comparison, title: str) -> str:
    # Autoescaping keeps a model's names text.
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for show in (units.abbreviated, units.counted, units.decibels, units.percent):
        environment.filters[show.__name__] = show
    rows = {layer.name: row for row, layer in enumerate(comparison.layers)}
    return environment.get_template("page.html").render(
        c=comparison, title=title, rows=rows, plots=plots, sound_db=SOUND_DB, version=__version__
    )
