import pytest

import hybrid
from hybrid import circuits

# Compiling starts two processes, so most tests share this program.
ALARM = r"""
:- use_module(library(lists)).
0.1::burglary. t(0.2)::quake. 0.5::unused.
0.9::alarm :- burglary.
0.3::alarm :- quake.
t(0.7)::calls(P) :- alarm, member(P, [ann, bob]).
0.2::sky(sun); 0.5::sky(rain).
0.6::wet :- sky(rain).
calm :- \+alarm, \+sky(sun), \+sky(rain).
evidence(wet, false).
query(burglary). query(calm). query(sky(rain)).
:- writenl("loaded").
"""


@pytest.fixture(scope="session")
def needs_problog():
    import importlib.util

    if not all(map(importlib.util.find_spec, ("problog", "pysdd"))):
        pytest.skip("needs the problog extra")


@pytest.fixture(scope="session")
def alarm(needs_problog, tmp_path_factory):
    path = tmp_path_factory.mktemp("alarm") / "alarm.pl"
    path.write_bytes(ALARM.replace("\n", "\r\n").encode("utf-16"))
    return circuits.load_program(path, observe=["calls(_)", "alarm"])


@pytest.fixture(params=["torch", "ptx"])
def on(request, ptx_device):
    """The device, with one backend forced for the weights and the circuit."""
    with hybrid.use(request.param):
        yield ptx_device


@pytest.fixture
def load(tmp_path):
    def load_text(text, name="program.pl", **options):
        (tmp_path / name).write_text(text)
        return circuits.load_program(tmp_path / name, **options)

    return load_text
