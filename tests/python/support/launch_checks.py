"""Captures calls in graphs, and watches them through torch's profiler."""

import collections
import json
import re
import time

import torch
from torch.profiler import ProfilerActivity, profile, record_function

FORBIDDEN_CALLS = re.compile("memcpy|memset|alloc|free|memcreate|memmap|synchronize", re.IGNORECASE)


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def kernels_of_warm_calls(work, calls, folder):
    """The name of each kernel launched. Any copy, allocation from the driver or wait fails."""
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        # torch and the driver stamp events with different clocks: keep the span clear of others.
        time.sleep(0.01)
        with record_function("warm calls"):
            for _ in range(calls):
                work()
        time.sleep(0.01)
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    summary = str(collections.Counter((e.get("cat"), e.get("name")) for e in events))

    def of_kind(*kinds):
        return [event for event in events if event.get("cat") in kinds]

    assert not of_kind("gpu_memcpy", "gpu_memset"), summary

    (span,) = [event for event in of_kind("user_annotation") if event["name"] == "warm calls"]
    during = [
        event["name"]
        for event in of_kind("cuda_runtime", "cuda_driver")
        if span["ts"] <= event["ts"] and event["ts"] + event["dur"] <= span["ts"] + span["dur"]
    ]
    assert not list(filter(FORBIDDEN_CALLS.search, during)), summary
    return [event["name"] for event in of_kind("kernel")]
