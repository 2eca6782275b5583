"""Kernels compile on several threads, and each compile parses Python."""

import ast
import concurrent.futures
import gc
import time

import ingot._compiler.triton  # noqa: F401

SOURCE = "def kernel(x):\n" + "    x = f(x, [x + 1, (x, x * 2)])\n" * 20


def parse_at_depth(depth):
    return parse_at_depth(depth - 1) if depth else ast.dump(ast.parse(SOURCE))


def test_threads_parse_while_the_collector_switches_between_them():
    def switch(phase, info):
        time.sleep(1e-4)

    expected, thresholds = parse_at_depth(0), gc.get_threshold()
    gc.callbacks.append(switch)
    gc.set_threshold(100, 10**6, 10**6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            found = list(pool.map(parse_at_depth, range(24)))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(switch)
    assert found == [expected] * 24
