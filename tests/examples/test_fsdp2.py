"""The FSDP2 example, on the CPU's ranks."""

import contextlib
import io

import fsdp2
from support.ranks import run_ranks


def _printed(*runs):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for steps, folder in runs:
            fsdp2.train("delayed", steps, folder)
    return out.getvalue().splitlines()


def test_it_learns_and_a_second_run_carries_on(tmp_path):
    lines = run_ranks(2, _printed, (6, None), (3, tmp_path), (3, tmp_path))[0]
    assert lines[:6] == lines[6:]
    assert float(lines[5].split()[-1]) < 0.8 * float(lines[0].split()[-1])
