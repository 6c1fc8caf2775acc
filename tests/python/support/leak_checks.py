"""Looks for leaked references and leaked memory of Python's."""

import gc
import sys
import tracemalloc

ROUNDS = 100


def assert_no_leak(one_round, watched):
    def references_after(rounds):
        for _ in range(rounds):
            one_round()
        # Looked-up names and free lists grow for a while without being leaks.
        sys._clear_type_cache()
        gc.collect()
        return [sys.getrefcount(each) for each in watched]

    references = references_after(5)
    tracemalloc.start()
    try:
        references_after(ROUNDS)
        before = tracemalloc.get_traced_memory()[0]
        assert references_after(ROUNDS) == references
        growth = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert growth < ROUNDS * sys.getsizeof([])
