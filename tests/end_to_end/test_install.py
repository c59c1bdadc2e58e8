"""The installed package serves from outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.end_to_end.server import ROOT, Server
from tests.models import save_model

PACKAGES = ("serve", "model", "ops", "launch")
ALONE = ("--no-deps", "--no-build-isolation", "--no-index", "--quiet")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *ALONE], check=True)


def as_wheel(source):
    pip("wheel", source, "--wheel-dir", source / "wheels")
    (wheel,) = source.glob("wheels/lockstep_serve-*.whl")
    return wheel


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_it_serves_from_a_folder_with_modules_of_the_same_names(package, tmp_path):
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip("install", package(source), "--target", site)

    save_model(home / "model", "llama")
    for name in ("model.py", "ops.py", "launch.py"):
        (home / name).write_text("raise SystemExit('the wrong module')")
    with Server("--model", "model", cwd=home, env={"PYTHONPATH": site}) as server:
        assert server.request("/health_generate").status == 200
