"""Runs a script's `main` on job.json, and writes result.json: `python -P launcher.py SCRIPT`.

ProbLog and libsdd both recurse on depth, so the script gets a thread with a deep stack.
"""

import json
import os
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

DEEP_STACK_BYTES = 255 * 2**20
MOST_FRAMES = 200_000


def launch(script: str, folder: Path) -> NoReturn:
    def finish(result: dict[str, Any]) -> NoReturn:
        (folder / "result.json").write_text(json.dumps(result))
        os._exit(0)

    job = json.loads((folder / "job.json").read_text())
    sys.path += [path for path in job["packages"] if path not in sys.path]
    main = runpy.run_path(script)["main"]
    sys.setrecursionlimit(MOST_FRAMES)
    with open(os.devnull, "w") as sys.stdout, open(os.devnull, "w") as sys.stderr:  # a program may print without end
        try:
            finish(main(job, finish))
        except Exception as error:
            finish({"error": f"{type(error).__name__}: {error}".removesuffix(": ")})


if __name__ == "__main__":
    threading.stack_size(DEEP_STACK_BYTES)
    ThreadPoolExecutor(1).submit(launch, sys.argv[1], Path.cwd()).result()
