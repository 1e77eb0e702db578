"""The command line, as a process of its own."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "finback"]


def finback(*arguments, stdin="", env=None, status=0):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin if isinstance(stdin, bytes) else stdin.encode(),
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=300,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr or "--verbose" in arguments
    return done
