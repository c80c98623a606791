"""An outside project builds against what `cmake --install` gives, wherever that has been moved."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import ferrule

BUILD = Path(ferrule.__file__).parents[2]
EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [
    pytest.mark.unsanitized,
    pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason="no build folder"),
]


def run(*command, **variables):
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_cmake(prefix, tmp_path):
    run("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert ": 4\n" in run(tmp_path / "running_mean")
    assert "compile" in run(prefix / "bin/ferrule", "--help")


@pytest.mark.skipif(shutil.which("pkg-config") is None, reason="no pkg-config")
def test_pkg_config(prefix, tmp_path):
    folder = next(prefix.glob("**/pkgconfig"))
    flags = run("pkg-config", "--cflags", "--libs", "ferrule", PKG_CONFIG_PATH=str(folder)).split()
    run("g++", "-std=c++20", EXAMPLES / "running_mean.cpp", *flags, "-o", tmp_path / "program")
    assert ": 4\n" in run(tmp_path / "program", LD_LIBRARY_PATH=str(folder.parent))
