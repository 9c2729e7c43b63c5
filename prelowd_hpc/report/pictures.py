"""Figures as files. One whose results have not changed since it was saved is not drawn again."""

import base64
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.experiments.task_state import stamp
from prelowd_hpc.io.outputs import OutputFolder
from prelowd_hpc.report.figures import Sketch, figure_files
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.spreading import spread

log = logging.getLogger(__name__)


def save_figures(results: Results, sketches: Sequence[Sketch], folder: OutputFolder) -> dict[str, list[dict[str, str]]]:
    """Inside `styles.house_style`. Returns what the page shows of them, by section."""
    memo = results.reader.memo("figures")
    style = short_hash(
        [matplotlib.__version__, sorted(repr(one) for one in dict.items(matplotlib.rcParams) if one[0] != "backend")]
    )

    def paths(sketch: Sketch) -> list[Path]:
        return [folder.folder / name for name in sketch.files]

    def state(sketch: Sketch) -> list[str | None]:
        return [style, sketch.sources, *map(stamp, paths(sketch))]

    before = memo.read()
    due = [sketch for sketch in sketches if before.get(sketch.name, [None])[:-1] != state(sketch)]
    lacking = {sketch.name: before[sketch.name][-1] for sketch in sketches if sketch not in due}
    current = {name for one in sketches if one not in due for name in one.files}
    folder.remove(path.name for path in figure_files(folder.folder) if path.name not in current)
    lacking |= zip([one.name for one in due], spread(lambda one: _save(one, folder), due, 2), strict=True)
    memo.write({sketch.name: [*state(sketch), lacking[sketch.name]] for sketch in sketches})
    if letters := "".join(sorted({*"".join(lacking.values())})):
        log.warning(
            "No font on this machine has %s, so the figures show boxes for these; the page's text has them. Put a "
            "font that does, such as Noto Sans CJK, into ~/.fonts, and delete Matplotlib's list of fonts in %s.",
            letters[:20],
            matplotlib.get_cachedir(),
        )
    sections: dict[str, list[dict[str, str]]] = {}
    for sketch in sketches:
        if folder.is_ours((picture := paths(sketch)[0]).name):
            png = base64.b64encode(picture.read_bytes()).decode()
            sections.setdefault(sketch.section, []).append({"name": sketch.name, "caption": sketch.caption, "png": png})
    return sections


def _save(sketch: Sketch, folder: OutputFolder) -> str:
    """Unless it is empty. Returns the letters that no font has."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure = sketch.draw()
        if any(axes.has_data() for axes in figure.axes):
            # Laying out takes longer than drawing, and holds for every type.
            if engine := figure.get_layout_engine():
                engine.execute(figure)
            for name in sketch.files:
                with matplotlib.rc_context({"figure.constrained_layout.use": False}), folder.writing(name) as temporary:
                    figure.set_layout_engine(None)
                    figure.savefig(temporary, format=Path(name).suffix[1:])
    letters = set()
    for message in dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning):
        if glyph := re.match(r"Glyph (\d+)", message):
            letters.add(chr(int(glyph[1])))
        else:
            log.warning("Of the figure %s, Matplotlib says: %s", sketch.name, message)
    return "".join(letters)
