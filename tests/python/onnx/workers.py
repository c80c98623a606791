"""Runs checks in forked processes, so that a crash or a hang is reported as the result of one item."""

import argparse
import multiprocessing
import signal
from multiprocessing.connection import wait

SECONDS_FOR_ONE_ITEM = 300
MOST_PRINTED = 80

_pipe = None  # In a worker.


def report_crash_as(status):
    """Gives the item this status if the process dies from now on. A reference can crash too."""
    if _pipe:
        _pipe.send(status)


def _serve(check, items, pipe):
    global _pipe
    _pipe = pipe
    while (position := pipe.recv()) is not None:
        signal.alarm(SECONDS_FOR_ONE_ITEM)
        pipe.send(check(items[position]))


def run_isolated(check, items, jobs):
    """Yields each item with its (status, detail), in no fixed order."""
    context = multiprocessing.get_context("fork")
    waiting = list(reversed(range(len(items))))
    idle, busy = [], {}
    while waiting or busy:
        while waiting and len(busy) < jobs:
            if not idle:
                pipe, far_end = context.Pipe()
                idle.append((pipe, context.Process(target=_serve, args=(check, items, far_end), daemon=True)))
                idle[0][1].start()
                far_end.close()
            pipe, process = idle.pop()
            pipe.send(waiting[-1])
            busy[pipe] = (process, waiting.pop(), "crashed")
        for pipe in wait(list(busy)):
            process, position, if_dead = busy.pop(pipe)
            try:
                result = pipe.recv()
            except EOFError:
                process.join()
                result = (if_dead, f"exit status {process.exitcode}")
            else:
                if isinstance(result, str):
                    busy[pipe] = (process, position, result)
                    continue
                idle.append((pipe, process))
            yield items[position], result
    for pipe, process in idle:
        pipe.send(None)
        process.join()


def print_failures(failures):
    for name, (status, detail) in sorted(failures.items())[:MOST_PRINTED]:
        print(f"{status} {name}: {' '.join(detail.split())[:240]}")


def fuzzer_parser(description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--print", type=int, metavar="SEED", help="print one program, and run nothing")
    return parser
