"""Traces and compiled code that are kept between processes."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sweep.execution import cache

DOUBLE = """
import platform, socket, sys
import jax, numpy
platform.node = socket.gethostname = lambda: sys.argv[1]
from sweep.execution import compiler
def double(x):
    print("traced")
    return 2 * x
print(compiler.call(double, numpy.float32(21)))
"""


def test_another_host_reuses_compiled_code_beside_jaxs_own_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def run(host):
        command = [sys.executable, "-c", DOUBLE, host]
        return subprocess.check_output(command, env=os.environ | settings, text=True).split()

    run("one")
    shutil.rmtree(tmp_path / "executables")  # Ours is lost while JAX's still has the code.
    assert run("one") == ["traced", "42.0"]
    assert run("another") == ["42.0"]


def test_only_a_change_to_the_code_changes_the_key():
    first = b'def area(r):\n    """Of a circle."""\n    return 3.14 * r * r\n'
    reworded = b'"""Shapes."""\ndef area(r):  # a disc\n\n    return (3.14 * r * r)\n'
    assert cache.without_prose(first) == cache.without_prose(reworded)
    assert cache.without_prose(first) != cache.without_prose(first.replace(b"3.14", b"3.15"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    return tmp_path


def test_of_several_that_want_an_entry_one_makes_it(folder):
    made = []

    def make():
        made.append(time.sleep(0.2))
        return "code"

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.cached("entry", make), range(4))) == ["code"] * 4
    assert len(made) == 1


def test_a_damaged_entry_is_made_again(folder):
    cache.cached("entry", lambda: "first")
    (entry,) = (path for path in folder.iterdir() if path.is_file())
    entry.write_bytes(entry.read_bytes().replace(b"first", b"worst"))
    assert cache.cached("entry", lambda: "second") == "second"
