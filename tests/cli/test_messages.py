"""Messages that must not send a user the wrong way."""

import pickle
import signal
from pathlib import Path

import pytest
from helpers import TINY, invoke, start, wait_for
from made_up import TWO_FIELDS, Page, entry, made_up

import prelowd_hpc as pl


@pytest.mark.parametrize(
    ("study", "setting"),
    [
        ("paper", "model.modes=99"),
        ("paper", "training.batch_sise=3"),
        ("paper", "datasets={pde: difusion}"),
        ("paper", "source.dims=3"),
        ("beyond", "source.dims=2"),
        ("starter", "datasets={pde: burgers, coefficients: 0.01}"),
    ],
)
def test_a_wrong_override_is_blamed_and_not_the_study(study, setting):
    said = invoke("plan", study, "--set", "name=a", "--set", setting, "--set", "keep_weights=no", expect=2).stderr
    assert said.startswith(f"Error: --set {setting}: ")


def test_a_wrong_line_is_still_blamed_beside_a_sound_override():
    Path("a.yaml").write_text("extends: paper\nmodel: {modes: 99}")
    assert "a.yaml, line 2" in invoke("plan", "a.yaml", "--set", "name=b", expect=2).stderr


def test_a_mistake_has_its_message_as_its_one_argument_in_any_process():
    with pytest.raises(pl.PrelowdError, match=r"^--set model\.modes=99: .*99") as caught:
        pl.load_study("paper", ["model.modes=99"])
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args == (str(caught.value),)


def test_a_solver_step_that_divides_but_is_absurdly_small_is_called_that():
    said = invoke("plan", "paper", "--set", "data.solver_dt=1e-15", expect=2).stderr
    assert "5e+13 steps" in said
    assert "divide" not in said


@pytest.mark.parametrize("text", ["", "# to do\n"])
def test_an_empty_profile_is_refused(text):
    Path("site.yaml").write_text(text)
    assert "site.yaml is empty" in invoke("plan", TINY, "--site", "site.yaml", expect=2).stderr


def test_with_a_hung_solver_the_first_ctrl_c_is_answered_and_the_second_ends_it(tmp_path):
    Path("hung.py").write_text(
        f"import time\ndef solve(initial, problem):\n    open({str(tmp_path / 'in')!r}, 'w')\n    time.sleep(900)"
    )
    process = start("run", TINY, "--set", "datasets={pde: hung, solver: hung.py}", "--workers", 1)
    wait_for(Path("in").exists)
    process.send_signal(signal.SIGINT)
    assert any("Press Ctrl-C again" in line for line in process.stderr)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130


def test_letters_that_the_font_lacks_get_one_warning_whose_advice_works():
    name = "\N{MATHEMATICAL SCRIPT CAPITAL A}"  # Matplotlib's own STIX has it, and DejaVu Sans not
    made_up(
        lambda run, eval_spec, n: entry([1] * n, h=[1] * n, hu=[1] * n),
        (TWO_FIELDS % "").replace("pond,", f"{name},"),
        "grid.configs=C0",
    )
    said = invoke("report", "out").stderr
    assert said.count(f"font lacks {name}") == 1
    assert "Glyph" not in said
    assert name in Page("out").text
    Path("fonts.mplstyle").write_text("font.family: DejaVu Sans, STIXGeneral")
    assert "font" not in invoke("report", "out", "--style", "fonts.mplstyle").stderr
