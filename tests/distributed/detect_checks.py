"""`hybrid detect` on ranks that are already running, against one process. Each rank runs these."""

import os
from unittest import mock

from torch import distributed

from hybrid.htm import AnomalyDetector
from tests.distributed.detect_runs import OPTIONS, assert_same_files, detect, files_in, write_series


class Launcher:
    """Gives the command torchrun's variables, and a file store in place of torchrun's own."""

    def __init__(self, folder, store, rank, size):
        self.store, self.rank, self.size, self.runs = store, rank, size, 0
        self.together, self.alone = folder / f"together{rank}", folder / "alone"  # only rank 0 has any input
        self.together.mkdir()

    def write(self, *series):
        for folder in (self.together, self.alone) if self.rank == 0 else ():
            write_series(folder, *series)

    def run(self, *arguments):
        self.runs += 1
        variables = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": str(self.size), "LOCAL_RANK": str(self.rank)}
        meeting = distributed.PrefixStore(f"run{self.runs}", self.store), self.rank, self.size
        with mock.patch.dict(os.environ, variables), mock.patch.object(distributed, "rendezvous") as rendezvous:
            rendezvous.return_value = iter([meeting])
            ending = detect(self.together, *arguments, *OPTIONS)
        assert rendezvous.called and not distributed.is_initialized()
        assert self.rank == 0 or (ending[1:] == ("", "") and not files_in(self.together))
        return ending

    def compare(self, *arguments, code=0):
        ending = self.run(*arguments)
        assert ending[0] == (code if self.rank == 0 else min(code, 1))
        if self.rank == 0:
            assert ending == detect(self.alone, *arguments, *OPTIONS)
            assert_same_files(self.together, self.alone)


def check_more_ranks_than_series_then_more_series(launcher):
    launcher.write("a.csv", 10)
    launcher.compare("in", "--state", "state")
    launcher.write("a.csv", 12)
    launcher.write("bb.csv", 9, 2)
    launcher.compare("in", "--state", "state", "--json")
    launcher.write("bb.csv", 11, 2)
    with mock.patch("hybrid.anomaly.files.sharding._SERIES_A_MESSAGE", 1):
        launcher.compare("in", "--state", "state")


def check_series_that_end_early_leave_their_ranks(launcher):
    launcher.write("a.csv", 35)
    with mock.patch("hybrid.anomaly.files.scoring._CPU_CHUNK", (16, 16)):
        launcher.compare("in", "-o", "out")


def check_bad_input_is_reported_once(launcher):
    launcher.compare("absent.csv", code=1)
    launcher.compare("in", "--preset", "fast", code=1)
    launcher.compare("in", "--unknown", code=2)


def check_a_failure_on_any_rank_ends_all(launcher):
    for failing in (0, launcher.size - 1):
        fault = RuntimeError("out of memory\nand advice") if launcher.rank == failing else None
        with mock.patch.object(
            AnomalyDetector, "update", AnomalyDetector.update if fault is None else mock.Mock(side_effect=fault)
        ):
            code, out, error = launcher.run("in", "--state", "state")
        assert code == 1
        if launcher.rank == 0:
            assert (out, error) == ("", f"hybrid: rank {failing}: RuntimeError: out of memory\n")
            assert_same_files(launcher.together, launcher.alone)


def check_a_rank_that_vanishes_ends_all(launcher):
    """It comes last, since the last rank really does end here."""
    vanish = launcher.rank == launcher.size - 1
    with mock.patch.object(AnomalyDetector, "update", (lambda *_: os._exit(0)) if vanish else AnomalyDetector.update):
        code, _, error = launcher.run("in", "--state", "state")
    assert code == 1
    if launcher.rank == 0:
        assert error.startswith(f"hybrid: lost rank {launcher.size - 1}") and error.count("\n") == 1
        assert_same_files(launcher.together, launcher.alone)
