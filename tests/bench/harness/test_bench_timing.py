"""The taking of turns."""

import pytest
import torch

from bench.harness import timing

CPU = torch.device("cpu")


@pytest.mark.parametrize(("floor_us", "rounds"), [(5.0, 3), (2000.0, 3 * timing.HEAVY_SPLIT)])
def test_every_job_runs_once_a_round(monkeypatch, floor_us, rounds):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)
    heard = []
    times = timing.take_turns(
        dict.fromkeys("abc", timing.Job(list, CPU)), 3, floor_us, heard.append
    )
    assert times == dict.fromkeys("abc", [3000.0] * rounds)
    turns = ["".join(heard[i : i + 3]) for i in range(0, len(heard), 3)]
    assert {"".join(sorted(turn)) for turn in turns} == {"abc"}
    assert len(set(turns)) > 1


def test_host_time_leaves_out_the_wait_between_bursts(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: spend(1))
    assert timing.host_times_us(lambda: spend(3e-6), CPU, 4) == pytest.approx([3] * 4)
    assert int(clock[0]) == timing.WARM_UP_BURSTS + 4


def test_a_turn_waits_until_the_process_is_idle(monkeypatch):
    clock = iter([0, 1, 1, 2, 2, 2, "unread"])
    monkeypatch.setattr(timing.time, "process_time", lambda: next(clock))
    timing.wait_for_idle_threads()
    assert next(clock) == "unread"
