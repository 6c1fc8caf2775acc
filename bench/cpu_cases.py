"""The CPU suite's cases: lists and attentions, and on how many threads each is measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bench.attention_cases import AttentionCase
from bench.list_cases import ListCase
from bench.results import CPU_MEASURES

LARGE_SIDE = 2048
# One thread takes seconds over the whole batch.
SEQUENCES_ON_ONE_THREAD = 32


@dataclass(frozen=True)
class CpuCase:
    work: ListCase | AttentionCase
    measures: tuple[str, ...] = tuple(CPU_MEASURES)

    @property
    def name(self) -> str:
        return f"cpu-{self.work.name}"

    @property
    def problems(self) -> int:
        return len(self.work.sizes if isinstance(self.work, ListCase) else self.work.q_lengths)


def derive(
    lists: Mapping[str, ListCase], attentions: Mapping[str, AttentionCase]
) -> dict[str, CpuCase]:
    bert = replace(attentions["bert-256"], dtype="f32")
    first = bert.q_lengths[:SEQUENCES_ON_ONE_THREAD]
    short_bert = replace(bert, name=f"bert-{len(first)}", q_lengths=first, k_lengths=first)
    cases = [
        CpuCase(lists["f32-128"]),
        CpuCase(lists["f64-512"]),
        CpuCase(ListCase("square", "f32", [(LARGE_SIDE, LARGE_SIDE, LARGE_SIDE)])),
        CpuCase(short_bert, ("cpu-one",)),
        CpuCase(bert, ("cpu-all",)),
        CpuCase(ListCase("bf16-groups", "bf16", [(m, 1024, 1024) for m in range(64, 185, 8)])),
        CpuCase(ListCase("bf16-square", "bf16", [(LARGE_SIDE, LARGE_SIDE, LARGE_SIDE)])),
        CpuCase(ListCase("bf16-rows", "bf16", [(1, 1024, 1024)] * 16)),
        CpuCase(AttentionCase("bf16-attention", "bf16", 12, 12, 64, [512] * 8, [512] * 8)),
    ]
    return {case.name: case for case in cases}
