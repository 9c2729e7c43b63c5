"""Keep a study's results in results/, or put them back into a workspace.

    python scripts/records.py keep DIR results/NAME
    python scripts/records.py restore DIR results/NAME

`keep` writes each finished run's result.json as a line of records.jsonl, with the resolved study and the summary.
After `restore`, `collate` and `report` work on DIR, and running the study there trains only what is missing.
"""

import json
import shutil
import sys
from pathlib import Path

import prelowd_hpc as pl
from prelowd_hpc.experiments.workspace import RESULT, Workspace
from prelowd_hpc.io.records import read_record, write_record


def keep(root: Path, kept: Path) -> None:
    workspace = Workspace.open(root)
    paths = [workspace.folder(task) / RESULT for task in workspace.tasks]
    lines = [json.dumps(read_record(path), separators=(",", ":")) + "\n" for path in paths if path.exists()]
    kept.mkdir(parents=True, exist_ok=True)
    (kept / "records.jsonl").write_text("".join(lines))
    pl.collate(root)
    shutil.copyfile(root / "study.yaml", kept / "study.yaml")
    shutil.copyfile(root / "tables" / "summary.csv", kept / "summary.csv")
    print(f"Kept {len(lines)} results in {kept}.")


def restore(root: Path, kept: Path) -> None:
    workspace = Workspace(pl.load_study(kept / "study.yaml"), root)
    workspace.check_compatible()
    workspace.remember(workspace.tasks)
    records = {record["id"]: record for record in map(json.loads, (kept / "records.jsonl").read_text().splitlines())}
    for task in workspace.tasks:
        if task.id in records and not (path := workspace.folder(task) / RESULT).exists():
            write_record(path, records[task.id])


if __name__ == "__main__":
    {"keep": keep, "restore": restore}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
