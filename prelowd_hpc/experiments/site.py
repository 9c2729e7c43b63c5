"""The site profile: a YAML file that says what to ask Slurm for, stage by stage."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.errors import InputError
from prelowd_hpc.settings.documents import DocumentType
from prelowd_hpc.settings.validation import (
    Count,
    Positive,
    Settings,
    SettingsConflict,
    Whole,
    as_list,
    inherit,
    validate,
)

PROFILE = DocumentType("site profile", ("slurm/*.yaml",), format_version=1)
OMIT = "omit"  # as a value: the script lacks the option, whatever would have set it

# Options that the launcher sets itself, with the key that controls them where there is one.
_RESERVED = {
    "mem": "memory_gb",
    "cpus-per-task": "cpus",
    "nodes": "the stage's `nodes`",
    "ntasks": "the stage's `ranks`",
    "ntasks-per-node": "the stage's `ranks`",
    "array": "pack and max_parallel",
    "cluster": "`export SLURM_CLUSTERS=name`, which Slurm's other commands obey too,",
    "clusters": "`export SLURM_CLUSTERS=name`, which Slurm's other commands obey too,",
} | dict.fromkeys(("dependency", "job-name", "output", "error", "open-mode", "signal", "hold", "wrap", "wait"), "")
_RESERVED |= dict.fromkeys(("parsable", "quiet", "test-only"), "")  # these change the reply that holds the job's id
_MAY_BE_OMITTED = ("mem", "cpus-per-task", "nodes", "ntasks", "ntasks-per-node", "open-mode", "signal")
_SWITCHES = {"True": "true", "TRUE": "true", "yes": "true", "False": "false", "FALSE": "false", "no": "false"}


def parse_minutes(text: str) -> int:
    """Convert a Slurm time (M, M:S, H:M:S, D-H, D-H:M or D-H:M:S) to minutes, rounded up."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        raise ValueError("Give minutes, such as 90, or a Slurm time, such as 1:30:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return math.ceil((int(match[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))) / 60)


def _time(value: Any) -> str:
    text = str(value).strip().removesuffix(".0")
    if parse_minutes(text) < 1:
        raise ValueError("It should be at least one minute.")
    return text


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f\\]", text):
        raise ValueError("An #SBATCH line cannot hold a line break, tab or backslash. Remove it.")
    return text


def _options(options: dict[str, str | None]) -> dict[str, str]:
    """Check a profile's `sbatch` section, and spell its options as sbatch does."""
    named = {}
    for typed, value in options.items():
        name = typed.lstrip("-").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise SettingsConflict(
                f"{typed!r} is not an sbatch option.\nUse its long name, as in `mail-type: END`.", (typed,)
            )
        if str(value).lower() == OMIT and (name in _MAY_BE_OMITTED or name not in _RESERVED):
            named[name] = OMIT
            continue
        if name in _RESERVED:
            way_out = f"Use {_RESERVED[name]} instead." if _RESERVED[name] else "Remove it."
            raise SettingsConflict(f"a profile cannot set --{name}.\n{way_out}", (typed,))
        named[name] = _time(value) if name == "time" else "true" if value is None else _SWITCHES.get(value, value)
    return named


def _gigabytes(value: Any) -> Any:
    try:
        return OMIT if str(value).strip().lower() == OMIT else TypeAdapter(Positive).validate_python(value)
    except ValueError:
        raise ValueError("Give a positive number of GB, or omit to leave --mem out.") from None


Memory = Annotated[Literal["omit"] | float, BeforeValidator(_gigabytes)]
Line = Annotated[str, AfterValidator(_one_line)]
Time = Annotated[str, BeforeValidator(_time)]  # as typed


class Placement(Settings):
    """Where jobs go and how they start. A profile sets these keys for all stages, and a stage may set its own.

    Attributes:
        setup: Shell lines that run first, such as `module load`.
        sbatch: Any further options of sbatch, by their long names.
    """

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    setup: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    sbatch: Annotated[dict[str, Line | None], AfterValidator(_options)] = Field(default_factory=dict)


class Stage(Placement):
    """The time limit and the memory per node of one stage's jobs."""

    minutes: Time = "10"
    memory_gb: Memory = 2.0

    @property
    def extra_options(self) -> dict[str, str]:
        """The entries of `sbatch` that go into the batch script: all that are not `false` or `omit`."""
        return {key: value for key, value in self.sbatch.items() if value and value not in ("false", OMIT)}

    @property
    def gigabytes(self) -> float:
        """The memory to request per node, or 0 if that is left to the site's default."""
        is_shared_out = any(key.startswith("mem-per-") for key in self.extra_options)
        if isinstance(self.memory_gb, str):
            return 0
        return 0 if self.sbatch.get("mem") == OMIT and not is_shared_out else self.memory_gb


class MultiRankStage(Stage):
    """A stage whose jobs may run several processes, divided evenly among the nodes."""

    ranks: Count = 1
    nodes: Count = 1

    @model_validator(mode="after")
    def _ranks_fill_nodes(self) -> "MultiRankStage":
        if self.ranks % self.nodes:
            raise SettingsConflict(
                f"{self.ranks} ranks do not divide among {self.nodes} nodes.\nChange one.", "ranks", "nodes"
            )
        return self


class Generate(MultiRankStage):
    """The jobs that solve or import datasets. `mpi` is the value of srun's --mpi."""

    minutes: Time = "30"
    memory_gb: Memory = 4.0
    mpi: Line = "pmi2"


class Train(MultiRankStage):
    """The jobs that pretrain or fine-tune.

    Attributes:
        gpus: Per node, as are `cpus` and `memory_gb`.
        runs_at_once: The worker processes of a job, which share its cores and GPUs.
        stack: How many runs each worker trains together.
    """

    minutes: Time = "60"
    memory_gb: Memory = 16.0
    gpus: Whole = 0
    cpus: Count = 1
    runs_at_once: Count = 1
    stack: Count | None = None

    @property
    def names_its_gpus(self) -> bool:
        """Whether the `sbatch` section requests GPUs itself, as with `gres` or `gpus-per-node`."""
        lists = (self.extra_options.get(key, "") for key in ("gres", "tres-per-task"))
        return any(key.startswith("gpus") for key in self.extra_options) or any(
            re.search("gpu|shard|mps", v) for v in lists
        )

    @property
    def wants_gpus(self) -> bool:
        return bool(self.gpus) or self.names_its_gpus

    @property
    def threads(self) -> int:
        """The cores of each process."""
        return self.cpus // self.runs_at_once // (self.ranks // self.nodes)

    @model_validator(mode="after")
    def _every_process_has_its_share(self) -> "Train":
        if self.runs_at_once > self.cpus:
            raise SettingsConflict(
                f"runs_at_once is {self.runs_at_once}, but cpus is {self.cpus}.\nEach run needs a core: raise cpus.",
                "runs_at_once",
                "cpus",
            )
        if self.ranks > 1 and (self.runs_at_once > 1 or (self.stack or 1) > 1):
            raise SettingsConflict("several ranks train one run at a time.\nSet runs_at_once and stack to 1.", "ranks")
        for key, count in (("cpus", self.cpus), ("gpus", self.gpus)):
            if 0 < count < (each := self.ranks // self.nodes):
                raise SettingsConflict(
                    f"a node has {each} ranks, but {key} is {count}.\nEach needs one: raise {key}.", key
                )
        return self


class Limits(Settings):
    """The most that `resume` asks for when it doubles a task's time or memory, and how often it retries a task."""

    minutes: Time = "2880"
    memory_gb: Positive = 128
    attempts: Count = 3


class Site(Placement):
    """A site profile.

    Attributes:
        pack: How many fine-tunings one element of a job array does.
        max_parallel: The most array elements that run at a time.
        pretrain: What it does not set is taken from `train`.
        collate: The closing job, which writes the tables.
    """

    pack: Count = 11
    max_parallel: Count | None = None
    generate: Generate = Field(default_factory=Generate)
    train: Train = Field(default_factory=Train)
    pretrain: Train = Field(default_factory=Train)
    collate: Stage = Field(default_factory=Stage)
    limits: Limits = Field(default_factory=Limits)

    @model_validator(mode="before")
    @classmethod
    def _complete_pretrain(cls, values: Any) -> Any:
        return inherit(values, "pretrain", "train")

    def stage(self, name: str) -> Stage:
        """The settings of `generate`, `pretrain`, `finetune` or `collate`, with the profile's common ones filled in."""
        own: Stage = getattr(self, "train" if name == "finetune" else name)
        shared = {key: getattr(own, key) or getattr(self, key) for key in ("partition", "account", "qos", "constraint")}
        options = self.sbatch | own.sbatch
        time = own.minutes if options.get("time") == OMIT else options.pop("time", own.minutes)
        return own.model_copy(update=shared | {"setup": self.setup + own.setup, "sbatch": options, "minutes": time})


def load_site(site: str | Path) -> Site:
    """Read a site profile, or a shipped one by name."""
    document = PROFILE.read(path := PROFILE.locate(site))
    if not document.values and not re.search(r"(?m)^[^#\n]*(\{\s*\}|format_version)", path.read_text(errors="replace")):
        raise InputError(
            f"{path} is empty. Start from `prelowd init cpu` or `gpu`, or write {{}} for all the defaults."
        )
    return validate(Site, document)


def dump_site(site: Site) -> str:
    """The profile as YAML, with every default written out."""
    return PROFILE.text(site.model_dump(mode="json", exclude_none=True))
