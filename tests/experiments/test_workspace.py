import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from helpers import prelowd

import prelowd_hpc as pl
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.claims import SILENCE_SECONDS, Allocation, Cause, Outcome, claim, read_attempts
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.files import TEMPORARY, atomic
from prelowd_hpc.io.records import read_record, write_record


def claim_all(root, barrier, winners):
    barrier.wait()
    won = [number for number in range(200) if claim(root / str(number))]
    barrier.wait()  # the claims last as long as this process
    winners.put(won)


def test_of_racing_processes_exactly_one_gets_each_task(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier, winners = context.Barrier(3), context.Queue()
    for _ in range(3):
        context.Process(target=claim_all, args=(tmp_path, barrier, winners)).start()
    assert sorted(number for _ in range(3) for number in winners.get(timeout=200)) == list(range(200))


def test_a_slow_claimant_whose_draft_the_winner_has_swept_up_just_loses(tmp_path, monkeypatch):
    def overtaken(descriptor):
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        claim(tmp_path).end(Outcome(Cause.DONE))
        for path in tmp_path.glob(TEMPORARY):
            path.unlink()

    monkeypatch.setattr(os, "fsync", overtaken)
    assert claim(tmp_path) is None


def test_a_claim_is_free_once_it_is_ended_or_its_process_is_dead(tmp_path):
    held = claim(tmp_path)
    assert claim(tmp_path) is None
    held.end(Outcome(Cause.INTERRUPTED))
    code = "import pathlib, prelowd_hpc.experiments.claims as c; assert c.claim(pathlib.Path())"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert claim(tmp_path).attempt.number == 3


def test_another_hosts_claim_holds_until_its_heartbeat_stops(tmp_path):
    held = claim(tmp_path)
    held.end(Outcome(Cause.DONE))
    replace(held.attempt, host="elsewhere").write()
    assert claim(tmp_path) is None
    os.utime(held.attempt.path, (time.time() - SILENCE_SECONDS - 1,) * 2)
    assert claim(tmp_path)


def test_a_requeued_job_takes_over_and_its_earlier_self_finds_out(tmp_path):
    job = Allocation("name", "7_1", 10, 2)
    earlier = claim(tmp_path, job)
    assert claim(tmp_path, replace(job, job_id="7_2")) is None
    assert not earlier.is_lost()
    assert claim(tmp_path, job)
    assert earlier.is_lost()
    assert [attempt.allocation for attempt in read_attempts(tmp_path)] == [job, job]


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def write_half():
        with atomic(tmp_path / "a.json") as temporary:
            temporary.write_text("{")
            raise OSError("disk full")

    write_record(tmp_path / "a.json", {"x": 1})
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert read_record(tmp_path / "a.json") == {"x": 1}
    assert os.listdir(tmp_path) == ["a.json"]


def test_no_flipped_bit_in_a_record_gives_another_value(tmp_path):
    path, values = tmp_path / "a.json", {"error": 0.3125, "steps": 600}
    write_record(path, values)
    content = path.read_bytes()
    for position in range(len(content)):
        for bit in range(8):
            path.write_bytes(content[:position] + bytes([content[position] ^ 1 << bit]) + content[position + 1 :])
            try:
                found = read_record(path)
            except (DamagedError, InputError):
                continue
            assert found == values


@pytest.mark.parametrize("name", ["Bi\u00ebr", "Bie\u0308r"])
def test_both_spellings_of_an_accent_have_one_workspace(name):
    assert Workspace(pl.load_study("quick", [f"name={name}"])).root.name == "Bi\u00ebr"


def test_a_name_that_the_locale_cannot_encode_says_what_to_set(tmp_path):
    (tmp_path / "a.yaml").write_text("extends: quick\nname: Bi\u00ebr", encoding="utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Set PYTHONUTF8=1" in prelowd("plan", "a.yaml", expect=1, env=ascii_only).stderr
    prelowd("plan", "a.yaml", env=ascii_only | {"PYTHONUTF8": "1"})
