"""`bench` and `doctor`."""

from __future__ import annotations

import dataclasses
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.local.signals import exiting_on_signals

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from prelowd_hpc.bench.suite import Row
    from prelowd_hpc.experiments.slurm.doctor import Finding

_SECTIONS = (
    "steps",
    "frozen",
    "evaluation",
    "run",
    "overhead",
    "precision",
    "compile",
    "fno",
    "generation",
    "shapes",
    "grid",
    "accuracy",
    "forecast",
)
_PROBLEMS = ("euler", "dam-break", "diffusion-reaction", "burgers-2d", "burgers-3d", "gray-scott", "kuramoto")

_study = click.option("--study", default="paper", show_default=True, help="The study whose model and sizes are timed.")


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice([*_SECTIONS, "all"]))
@_study
@options.overrides
@click.option("--threads", type=click.IntRange(min=1), help="Threads, also of the baseline. [default: all cores]")
@click.option(
    "--seconds", default=10.0, show_default=True, help="Seconds spent on each timing, which makes at least three calls."
)
@click.option("--steps-to-stall", default=1400, show_default=True, help="Assumed length of a run that stops early.")
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A checkout of another release, as the baseline of `grid`.",
)
@click.option(
    "--peers",
    type=click.Path(exists=True, dir_okay=False),
    metavar="PYTHON",
    help="For `forecast`: that of an environment with clawpack and exponax. [default: this one]",
)
@click.option(
    "--problem", "problems", multiple=True, type=click.Choice(_PROBLEMS), help="For `forecast`. [default: all]"
)
@options.as_json
@exiting_on_signals()
def bench(
    sections: tuple[str, ...],
    study: str,
    overrides: tuple[str, ...],
    threads: int | None,
    seconds: float,
    steps_to_stall: int,
    against: Path | None,
    peers: str | None,
    problems: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure speed against a baseline: the textbook FFNO, eager, in fp32 and with FFTs.

    Without a section it times training steps. `generation` writes the study's data under the current folder for a
    while: 26 GB for the paper's. `accuracy` keeps its untimed runs in runs/bench-accuracy. At the paper's size
    `all` takes an hour on two cores.

    `forecast` has other baselines: classical solvers, at equal error. It keeps its references, models, records and
    figure in runs/bench-forecast.
    """
    from prelowd_hpc.bench.suite import Suite
    from prelowd_hpc.experiments.study.loading import load_study
    from prelowd_hpc.hardware.host import available_cores

    suite = Suite(
        load_study(study, overrides),
        threads or available_cores(),
        seconds,
        steps_to_stall,
        overrides,
        against,
        peers or sys.executable,
        problems or _PROBLEMS,
    )
    click.echo(", ".join(f"{key} {value}" for key, value in suite.machine().items()), err=as_json)
    click.echo(f"{'':<52}{'measured':>15}{'baseline':>12}{'speed-up':>10}{'GFLOP/s':>9}", err=as_json)
    rows = []
    for section in _SECTIONS if "all" in sections else dict.fromkeys(sections or ["steps"]):
        for row in suite.section(section):
            click.echo(_line(row), err=as_json)
            rows.append({"section": section, **dataclasses.asdict(row), "speedup": row.speedup})
    if as_json:
        text.print_json({"format_version": 1, "study": suite.study.name, "machine": suite.machine(), "rows": rows})


def _line(row: Row) -> str:
    value, baseline = (f"{number:.3g} {row.unit}" if number else "" for number in (row.value, row.baseline))
    speedup, gflops = f"{row.speedup:.2f}" if row.speedup else "", f"{row.gflops:.0f}" if row.gflops else ""
    return f"{row.what:<52}{value:>15}{baseline:>12}{speedup:>10}{gflops:>9}  {row.note}".rstrip()


@click.command()
@options.site()
@click.option("--probe", is_flag=True, help="Also run two short jobs on compute nodes, and save a timing for `plan`.")
@_study
def doctor(site: str | None, probe: bool, study: str) -> None:
    """Check whether this machine, or a cluster with a site profile, is ready."""
    from prelowd_hpc.experiments.site import load_site
    from prelowd_hpc.experiments.slurm import doctor
    from prelowd_hpc.experiments.study.loading import load_study

    if probe and not site:
        raise InputError("--probe runs jobs on a cluster, so it needs --site.")
    if not site:
        _report(_check_machine())
        return
    profile, timed = load_site(site), load_study(study)
    _report(doctor.check_site(profile))
    if probe:
        _report(doctor.probe(profile, timed))


def _check_machine() -> Iterator[Finding]:
    from prelowd_hpc.bench import readiness
    from prelowd_hpc.experiments.local import resources
    from prelowd_hpc.experiments.slurm.doctor import Finding
    from prelowd_hpc.hardware import host

    gpus, free = len(resources.visible_gpus()), text.size(shutil.disk_usage(".").free / 1e9)
    yield Finding(
        "ok",
        f"{host.available_cores()} cores, {host.available_memory() / 2**30:.0f} GB, "
        f"{gpus} GPUs, {free} of free disk here",
    )
    yield readiness.check_torch(wants_gpu=gpus > 0)
    yield from readiness.check_gpus()
    yield readiness.check_kernels()
    yield readiness.check_compiler()
    yield readiness.check_mpi_library()
    slurm = shutil.which("sbatch")
    yield Finding("ok", "sbatch is here; check a profile with --site" if slurm else "no Slurm here; use `prelowd run`")


def _report(findings: Iterable[Finding]) -> None:
    levels = set()
    for level, message in findings:
        levels.add(level)
        colour = {"ok": "green", "warning": "yellow", "error": "red"}[level]
        click.echo(click.style(f"{level:<8}", fg=colour) + message)
    if "error" in levels:
        raise click.exceptions.Exit(1)
