"""Runs Python in a fresh process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(*arguments, python=sys.executable, cwd=ROOT, **environment):
    """An `environment` entry of None is removed."""
    merged = {**os.environ, **environment}
    return subprocess.Popen(
        [str(word) for word in (python, *arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == status, output
    return output


def run(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)
