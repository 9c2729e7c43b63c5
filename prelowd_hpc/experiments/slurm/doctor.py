"""Checking a site profile against the real cluster."""

import contextlib
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.experiments.plan import probe_path
from prelowd_hpc.experiments.site import Site, Train, parse_minutes
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.jobs import CLOSING
from prelowd_hpc.experiments.slurm.sbatch import BatchScript, check_path, outside_any_job, python_module, submit_script
from prelowd_hpc.experiments.slurm.stuck import StuckJobDetector
from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import STAGES
from prelowd_hpc.io.files import tail
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.version import PACKAGE

_PROBE_MINUTES = 15


class Finding(NamedTuple):
    """One line of the output of `prelowd doctor`."""

    level: str  # ok, warning or error
    text: str


def check_site(site: Site) -> Iterator[Finding]:
    """Ask Slurm about every stage's script. Nothing is submitted."""
    try:
        yield Finding("ok", f"Slurm answers; arrays hold up to {queries.max_array_size():,} elements")
        partitions = queries.partitions()
    except SchedulerError as error:
        yield Finding("error", str(error))
        return
    for name in (*STAGES, CLOSING):
        yield from _check_stage(site, name, partitions)
    if site.generate.ranks > 1:
        offered = _mpi_plugins()
        if site.generate.mpi in offered:
            yield Finding("ok", f"srun offers --mpi={site.generate.mpi}")
        else:
            yield Finding("error", f"generate.mpi is {site.generate.mpi!r}, but srun offers: {', '.join(offered)}.")


def _check_stage(site: Site, name: str, partitions: dict[str, queries.Partition]) -> Iterator[Finding]:
    """Check one stage's partition and time limit, and have `sbatch --test-only` judge its script."""
    stage = site.stage(name)
    defaults = [label for label, partition in partitions.items() if partition.is_default]
    for label in stage.partition.split(",") if stage.partition else defaults:
        if label not in partitions:
            known = ", ".join(partitions)
            yield Finding("error", f"{name}: there is no partition {label!r}. The cluster has: {known}.")
            return
        limit = partitions[label].time_limit
        if partitions[label].is_too_short_for(parse_minutes(stage.minutes)):
            yield Finding("error", f"{name}: minutes is {stage.minutes}, but {label} allows {limit}. Lower it.")
            return
        if name == "finetune" and partitions[label].is_too_short_for(parse_minutes(site.limits.minutes)):
            yield Finding("warning", f"`resume` may ask for more time than {label}'s {limit}. Lower limits.minutes.")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.sh")
        script.write_text(BatchScript(Path(folder), "prelowd-doctor", stage, "true", PACKAGE.parent).text)
        try:
            with outside_any_job(stage):
                queries.call("sbatch", "--test-only", str(script))
        except SchedulerError as error:
            yield Finding("error", f"{name}: {' '.join(str(error).split())}. Change what this stage asks for.")
        else:
            yield Finding("ok", f"{name}: Slurm would accept the job")


def _mpi_plugins() -> list[str]:
    # Some versions print the list to standard error.
    listing = queries.call("sh", "-c", "srun --mpi=list 2>&1")
    return sorted(set(re.findall(r"\b(none|pmi\w+|cray\w*)\b", listing)))


def probe(site: Site, study: Study) -> Iterator[Finding]:
    """Run one short job with the ranks of `generate` and one with the resources of `train`, and wait for them."""
    check_path(Path.cwd())
    folder = Path(tempfile.mkdtemp(prefix="prelowd-probe-", dir=Path.cwd()))  # compute nodes do not see /tmp
    (folder / "study.yaml").write_text(dump(study))
    train = site.stage("finetune")
    assert isinstance(train, Train)
    arguments = {"generate": [], "finetune": [int(train.wants_gpus), train.threads, train.runs_at_once]}
    minutes = {name: min(_PROBE_MINUTES, parse_minutes(site.stage(name).minutes)) for name in arguments}
    jobs: dict[str, str] = {}
    try:
        for name, numbers in arguments.items():
            stage, command = site.stage(name), python_module("prelowd_hpc.bench.readiness", folder, name, *numbers)
            script = BatchScript(folder, f"{folder.name}-{name}", stage, command, PACKAGE.parent)
            jobs[name] = submit_script(script.ask_for(minutes[name], stage.gigabytes))
        yield Finding("ok", f"waiting for the probe's jobs, {' and '.join(jobs.values())}")
        names = {f"{folder.name}-{name}": name for name in jobs}
        while alive := [entry for entry in queries.queue(names) if entry.alive]:
            for entry in alive:
                if found := StuckJobDetector().of(entry, minutes[names[entry.name]]):
                    raise SchedulerError(
                        f"The probe's {names[entry.name]} job can never start: Slurm says {found[0].reason}. "
                        "Change what the profile asks for in that stage."
                    )
            time.sleep(3)
    except BaseException:
        with contextlib.suppress(SchedulerError):
            queries.call("scancel", *jobs.values())
        raise
    saved = probe_path(site, study)
    findings = [finding for name, job_id in jobs.items() for finding in _read_report(folder, name, job_id, saved)]
    if all(finding.level != "error" for finding in findings):
        shutil.rmtree(folder)
    yield from findings


def _read_report(folder: Path, name: str, job_id: str, timing: Path) -> list[Finding]:
    """The findings of one of the probe's jobs. The speed that it measured is saved to `timing`, for `plan`."""
    try:
        report = read_record(folder / f"{name}.json")
    except FileNotFoundError:
        log = folder / f"{job_id}_0_log.out"
        words = tail(log, 600).strip() or "It wrote no log: can compute nodes write to this folder?"
        return [Finding("error", f"{name} probe: the job failed; see {log}.\n{words}")]
    if "seconds_per_work" in report:
        write_record(timing, {"seconds_per_work": report["seconds_per_work"]})
    return [Finding(level, f"{name} probe: {text}") for level, text in report["findings"]]
