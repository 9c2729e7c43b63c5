"""The manual against the code."""

import json
import pkgutil
import re

import numpy as np
import pytest
from helpers import REPOSITORY, blocks_of, invoke
from pydantic import BaseModel

import prelowd_hpc as pl
from prelowd_hpc.experiments.site import Placement, Site
from prelowd_hpc.experiments.study.datasets import DatasetConfig
from prelowd_hpc.experiments.study.documents import STUDY
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.report.tables import setting_text

PAGES = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md"), REPOSITORY / "results/README.md"]


def documented(page, heading):
    """{key: default} from the table under a heading. A row may list several keys with as many defaults, or one."""
    section = (REPOSITORY / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    found = {}
    for first, second in re.findall(r"(?m)^\| (`.*?) \|(.*?)\|", section):
        keys, defaults = re.findall("`(.*?)`", first), re.findall("`(.*?)`", second) or [None]
        found |= zip(keys, defaults * (len(keys) // len(defaults)), strict=True)
    return found


def defaults(settings, whole=(), inherited=()):
    for name, value in settings:
        if isinstance(value, BaseModel) and name not in whole:
            yield from ((f"{name}.{key}", text) for key, text in defaults(value) if key not in inherited)
        else:
            yield name, setting_text(value) if isinstance(value, bool | int | float | str) else None


def test_the_study_reference_has_every_key_with_its_default():
    study = Study(datasets=DatasetConfig(pde="diffusion", coefficients=1))
    keys = dict(defaults(study, whole=["pretraining"])) | {"name": None, "extends": None}
    keys |= {f"datasets.{key}": text for key, text in defaults(DatasetConfig.model_construct())}
    del keys["datasets"]
    assert documented("docs/reference/studies.md", "Keys") == keys


@pytest.mark.parametrize(("name", "path"), STUDY.shipped().items(), ids=STUDY.shipped())
def test_every_shipped_study_is_listed(name, path):
    if path.parent.name == "jobs":
        assert f"| `{name}` |" in (REPOSITORY / "docs/reference/studies.md").read_text()
    else:
        assert f"| `{name}` |" in (REPOSITORY / "results/README.md").read_text()


def test_the_index_links_to_every_page():
    docs = REPOSITORY / "docs"
    pages = [path.relative_to(docs) for pattern in ("*/*.md", "*/*.ipynb") for path in docs.glob(pattern)]
    assert pages
    assert [page for page in pages if f"]({page})" not in (docs / "README.md").read_text()] == []


def test_the_profile_reference_has_every_key_with_its_default():
    keys = defaults(Site(), whole=["pretrain"], inherited=Placement.model_fields)
    assert documented("docs/how-to/cluster.md", "Site profiles") == dict(keys)


def test_the_references_example_plans(tmp_path):
    (tmp_path / "a.yaml").write_text(blocks_of("docs/reference/studies.md", "yaml")[0])
    assert pl.load_study("a.yaml").grid.configs == ("C0", "C1", "ends")


def test_the_readmes_lines_print_the_equation_and_forecast_a_blob_that_drifts_and_spreads(capsys):
    names, code = {}, blocks_of("README.md", "python")[0]
    exec(code, names)
    assert f"  # {capsys.readouterr().out}" in code
    # The heat kernel widens a Gaussian, whose centre moves at speed 1 along each axis of the periodic square.
    t, distance = 0.25, (names["x"] - 0.75 + 0.5) % 1 - 0.5
    widening = 1 + 4 * 0.002 * 100 * t
    exact = np.exp(-100 * (distance[:, None] ** 2 + distance**2) / widening) / widening
    last = names["forecast"].u.isel(time=-1)
    assert last.time == pytest.approx(t)
    np.testing.assert_allclose(last, exact, atol=1e-3)


def test_the_readmes_headline_figures_are_those_of_the_results():
    def numbers(text):
        return set(re.findall(r"\d+(?:[.,]\d+)*(?:e-?\d+)?", text))

    headlines = (REPOSITORY / "README.md").read_text().split("## Headline figures")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\| .*?\((docs/results/.*?)#.*?\)(.*)", headlines)
    assert len(rows) == headlines.count("\n| ") - 1
    for page, figures in rows:
        assert numbers(figures) <= numbers((REPOSITORY / page).read_text())


def test_the_python_reference_has_every_public_name():
    listed = re.findall(r"(?m)^::: prelowd_hpc\.(\w+)", (REPOSITORY / "docs/reference/python.md").read_text())
    assert sorted(listed) == sorted(set(pl.__all__) - {"__version__"})


def test_the_map_of_the_code_has_every_package():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (REPOSITORY / "docs/contributing.md").read_text())
    modules = {module.name for module in pkgutil.iter_modules(pl.__path__)} - {"__main__"}
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == modules


def test_the_notebook_is_stored_without_outputs():
    """`make docs` runs it."""
    cells = json.loads((REPOSITORY / "docs/tutorials/forecast.ipynb").read_text())["cells"]
    assert {len(cell["outputs"]) for cell in cells if cell["cell_type"] == "code"} == {0}


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in REPOSITORY.glob("prelowd_hpc/**/*.py"))
    quotes = re.findall(r"(?m)^\| `(.*?)` \|", (REPOSITORY / "docs/how-to/troubleshooting.md").read_text())
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in source] == []


def test_the_repositorys_files_that_text_names_exist():
    """In pages, comments and messages. A module may be named from any folder above it."""
    folders = ("docs", "jobs", "prelowd_hpc", "results", "scripts", "slurm", "tests")
    files = [path for folder in folders for path in (REPOSITORY / folder).rglob("*") if path.is_file()]
    texts = [path for path in files if path.suffix in (".md", ".py", ".c", ".h", ".yaml", ".sh", ".sbatch", ".ipynb")]
    texts = [path for path in texts if not path.is_relative_to(REPOSITORY / "tests")]
    texts += [REPOSITORY / name for name in ("README.md", "Makefile", "setup.cfg", "setup.py")]
    named = {
        (path.name, name)
        for path in texts
        for name in re.findall(r"(?<![\w/.$}-])(?:[a-z_-]+/)+[a-z_-]+\.(?:py|md|ipynb|sh|sbatch)\b", path.read_text())
    }
    known = "".join(f"{path}\n" for path in files)
    assert len(named) > 20
    assert [(where, name) for where, name in named if f"/{name}\n" not in known] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere_and_commands_have_their_options(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
    inner = r"\$\((.*?)\)"  # a command within a command
    commands = "\n".join([re.sub(inner, "", page.read_text()), *re.findall(inner, page.read_text())])
    for command, rest in re.findall(r"(?m)(?:^|`)prelowd ((?:data )?[a-z]+)([^`#\n]*)", commands):
        usage = invoke(*command.split(), "--help").stdout
        assert [option for option in re.findall(r" (--?[a-z-]+)", rest) if option not in usage] == []
