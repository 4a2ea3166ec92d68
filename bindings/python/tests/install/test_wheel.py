import json
import os
import sys
import zipfile

from support import ROOT, require, run

PROGRAM = """
import importlib.metadata, sys
import numpy as np
import meshmuon

assert meshmuon.__file__.startswith(sys.prefix)
assert importlib.metadata.version("meshmuon") == meshmuon.__version__
assert [r for r in importlib.metadata.requires("meshmuon") if "extra" not in r] == ["numpy>=1.23"]
x = np.random.default_rng(0).normal(size=(8, 24))
x = meshmuon.orthogonalize(x, ns_steps=8, coefficients="polar_express")
assert np.allclose(x @ x.T, np.eye(8), atol=1e-3)
libraries = {line.split()[-1] for line in open("/proc/self/maps") if "libmuon" in line}
assert libraries and all(path.startswith(sys.prefix) for path in libraries), libraries
if "mpi" in sys.argv:
    meshmuon.Mesh.from_mpi().shutdown()
print("it works")
"""


def like_the_dev_build():
    """With the same flags and relative paths, ccache has most objects already."""
    presets = json.loads((ROOT / "CMakePresets.json").read_text())["configurePresets"]
    [dev] = (preset["cacheVariables"] for preset in presets if preset["name"] == "dev")
    defines = {name: value for name, value in dev.items() if name.startswith("CMAKE_")}
    settings = ["-Cbuild-dir=build/dev", f"-Ccmake.build-type={defines.pop('CMAKE_BUILD_TYPE')}"]
    defines["MUON_WITH_CUDA"] = "OFF"
    return settings + [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]


def test_a_wheel_built_from_the_sdist_works_in_a_fresh_environment(tmp_path):
    require("scikit_build_core", load=False)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def python(interpreter, *arguments, cwd=tmp_path):
        return run(interpreter, *arguments, env=environment, cwd=cwd, timeout=850)

    build_sdist = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    python(sys.executable, "-c", build_sdist, tmp_path, cwd=ROOT)
    [sdist] = tmp_path.glob("*.tar.gz")
    run("tar", "-xf", sdist, "-C", tmp_path)
    source = tmp_path / sdist.name.removesuffix(".tar.gz")
    # ccache tells compilers apart by name, and scikit-build-core would call these gcc and g++.
    environment = {"CC": "cc", "CXX": "c++", **environment, "CCACHE_BASEDIR": str(source)}
    python(sys.executable, "-m", "pip", "wheel", "--no-deps", *like_the_dev_build(), source)
    [wheel] = tmp_path.glob("*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {"meshmuon/libmuon.so.1", "meshmuon/py.typed", "meshmuon/torch/__init__.py"} <= set(
        files
    )
    assert all(name.startswith("meshmuon") for name in files)

    python(sys.executable, "-m", "venv", "--without-pip", "fresh")
    fresh = tmp_path / "fresh/bin/python"
    python(sys.executable, "-m", "pip", "--python", fresh, "install", "--no-compile", wheel)
    with_mpi = os.environ.get("MUON_REQUIRE_ALL") == "ON" or "meshmuon/libmuon_mpi.so" in files
    assert "it works" in python(fresh, "-c", PROGRAM, *["mpi"] * with_mpi)
