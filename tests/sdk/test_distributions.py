"""The wheel, the source distribution, the git URL, the source and the crates. Most of these compile
the library, so CI leaves them to `./dev package --check`."""

import json
import os
import re
import shutil
import sys
import zipfile
from urllib.parse import quote

import pytest
from sdk_support import DIST, PLAIN, ROOT, VERSION, run, tool, traces_of_this_machine

pytestmark = pytest.mark.skipif(DIST is None, reason="run ./dev package --check")


def online():
    """A plain machine that can still reach its package registries."""
    kept = ("HOME", "PIP_", "CARGO_", "RUSTUP_", "SSL_", "REQUESTS_", "CURL_")
    names = [name for name in os.environ if name.startswith(kept) or "proxy" in name.lower()]
    return PLAIN | {name: os.environ[name] for name in names}


def step_after_installing(requirement, folder):
    run(sys.executable, "-m", "venv", "fresh", cwd=folder)
    run("fresh/bin/pip", "install", "--no-compile", requirement, cwd=folder, env=online())
    assert VERSION in run("fresh/bin/meshmuon", "info", cwd=folder)
    shutil.copy(ROOT / "tests/sdk/step.py", folder)
    return json.loads(run("fresh/bin/python", "step.py", cwd=folder))


def test_the_wheel_installs_with_its_jax_extra(tmp_path):
    [wheel] = DIST.glob(f"meshmuon-{VERSION}-*.whl")
    assert step_after_installing(f"{wheel}[jax]", tmp_path) == {"version": VERSION, "optax": True}


def test_the_wheel_has_the_plugins_and_does_not_name_this_machine(tmp_path):
    [wheel] = DIST.glob(f"meshmuon-{VERSION}-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    plugins = {path.name for path in ROOT.glob("build/package/lib/libmuon_*.so")}
    assert {path.name for path in tmp_path.glob("meshmuon/libmuon_*.so")} >= plugins
    assert traces_of_this_machine(list(tmp_path.rglob("*"))) == []


def test_the_source_distribution_installs(tmp_path):
    sdist = DIST / f"meshmuon-{VERSION}.tar.gz"
    assert step_after_installing(sdist, tmp_path) == {"version": VERSION, "optax": False}


def test_the_git_url_installs(tmp_path):
    url = f"meshmuon @ git+file://localhost{quote(str(ROOT))}"
    assert step_after_installing(url, tmp_path) == {"version": VERSION, "optax": False}


def test_the_manuals_install_from_source_works_in_a_clean_clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    [script] = re.findall(r"(?s)```sh\n(cmake --preset.*?)```", (ROOT / "docs/c.md").read_text())
    path = f"{PLAIN['PATH']}:{os.path.dirname(tool('cmake'))}"
    run("bash", "-ec", script, cwd=tmp_path / "clone", PREFIX=tmp_path / "prefix", PATH=path)
    shutil.rmtree(tmp_path / "clone")
    assert (
        json.loads(run("prefix/bin/muon-bench", "2x48x32", "--json", cwd=tmp_path))["matrices"] == 2
    )


def test_the_crates_build_and_take_a_step(tmp_path):
    for name in ("meshmuon", "meshmuon-sys"):
        run("tar", "-xf", DIST / f"{name}-{VERSION}.crate", cwd=tmp_path)
    user = tmp_path / "user"
    (user / "src").mkdir(parents=True)
    shutil.copy(ROOT / "tests/rust/new_crate.rs", user / "src/main.rs")
    (user / "Cargo.toml").write_text(f"""
        [package]
        name = "user"
        edition = "2021"
        [dependencies]
        meshmuon = {{ path = "../meshmuon-{VERSION}" }}
        [patch.crates-io]
        meshmuon-sys = {{ path = "../meshmuon-sys-{VERSION}" }}
        """)
    path = ":".join([PLAIN["PATH"], *(os.path.dirname(tool(name)) for name in ("cargo", "cmake"))])
    run("cargo", "build", "--release", cwd=user, env=online(), PATH=path)
    assert "libmuon" not in run("ldd", "target/release/user", cwd=user)
    run("target/release/user", cwd=user)
