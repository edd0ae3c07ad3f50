"""The README and the Makefile, in a fresh clone and from a wheel. To spare the downloads, dependencies are borrowed."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from docs.recipes import MAKE
from docs.terminal import as_flags, user_environment

from docs import manual
from support.lab import ROOT
from support.roles import LONG_TIMEOUTS

pytestmark = [pytest.mark.realtime, pytest.mark.timeout(900)]
LABGRID = Path(".venv/labgrid")
MYPY_CACHE = Path("build/mypy")


def shell(script, folder, environment):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, text=True, **pipes)
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    return done.stdout


def clone_into(folder):
    """What git has, or would add. Returns the files' names."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("a clone needs git, and a repository")
    listed = shell("git ls-files -z --cached --others --exclude-standard", ROOT, None).split("\0")
    names = [name for name in listed if (ROOT / name).is_file()]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return names


def lend_programs(venv):
    """pip writes no script for a package that it finds already there."""
    for name in ("pytest", "mypy", "lint-imports", "mkdocs", "ruff"):
        if (ours := Path(sys.executable).with_name(name)).exists():
            content = ours.read_bytes()
            if content.startswith(b"#!"):
                content = f"#!{venv}/bin/python\n".encode() + content.partition(b"\n")[2]
            (venv / "bin" / name).write_bytes(content)
            (venv / "bin" / name).chmod(0o755)


def assert_shows_a_report(output):
    assert "PASS" in output
    assert "holds-speed" in Path(output.splitlines()[-1].removeprefix("Report: ")).read_text()


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    """Every package here but twinrig, and those that a new environment has by itself."""
    folder = tmp_path_factory.mktemp("borrowed")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith(("twinrig", "__editable__", "pip-")) and path.name != "pip":
            (folder / path.name).symlink_to(path)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not shutil.which("make"):
        pytest.skip("there is no make")
    folder = tmp_path_factory.mktemp("clone")
    clone_into(folder)
    if (ROOT / MYPY_CACHE).exists():
        shutil.copytree(ROOT / MYPY_CACHE, folder / MYPY_CACHE)
    return folder


@pytest.mark.parametrize("command", MAKE)
def test_make(clone, borrowed, command):
    environment = user_environment(clone) | borrowed | {"PYTHON": sys.executable} | MAKE[command]
    if command != "make demo":
        shell("make .venv/bin/python", clone, environment)
        lend_programs(clone / ".venv")
        if (ROOT / LABGRID).exists() and not (clone / LABGRID).exists():
            (clone / LABGRID).symlink_to(ROOT / LABGRID)
    output = shell(command, clone, environment)
    if command == "make demo":
        assert_shows_a_report(output)
    if command.startswith("make test"):
        assert output.count(" passed") == 2, output


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """And the names of the files that it was built from."""
    folder = tmp_path_factory.mktemp("wheel")
    names = clone_into(folder)
    shell("python -m pip wheel --no-deps --wheel-dir dist .", folder, user_environment(Path(sys.executable).parent))
    return next(folder.glob("dist/*.whl")), names


def test_the_wheel_has_every_file_of_the_packages_and_no_other_name(wheel):
    path, names = wheel
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    wanted = {
        package.replace(".", "/") + name.removeprefix(folder)
        for package, folder in folders.items()
        for name in names
        if name.startswith(f"{folder}/")
    }
    with zipfile.ZipFile(path) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_the_readme_works_from_a_wheel(wheel, borrowed, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    lend_programs(venv)
    environment = user_environment(venv / "bin") | borrowed
    script = "\n".join(command.text for command in manual.blocks("README.md")[1])
    script = script.replace("--as emulated", f"--as emulated {as_flags(LONG_TIMEOUTS)}")
    output = shell(script.replace("/path/to/twinrig", str(wheel[0])), tmp_path, environment)
    assert output.count("2 passed") == 2, output
    assert shell("python -c 'import twinrig; print(twinrig.__file__)'", tmp_path, environment).startswith(str(venv))
    assert_shows_a_report(shell("twinrig demo", tmp_path, environment))
