"""Runs the notebook outside a clone, in a kernel that has Colab's versions already imported."""

import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import pytest
from uv import find_uv_bin

from helpers import REPOSITORY_ROOT, read_metric, write_image_directory

# From googlecolab/backend-info, 19 August 2026. PyTorch is the version in constraints.txt, which
# shares its CUDA libraries with the other tests' environment. The TPU runtime has no timm.
COLAB_PYTHON = "3.13"
COLAB_PACKAGES = (
    "numpy==2.1.3", "jax==0.7.2", "jaxlib==0.7.2", "scipy==1.16.3", "pillow==11.3.0",
    "matplotlib==3.10.0", "ipykernel==6.17.1", "ipython==7.34.0", "pip==24.1.2",
)  # fmt: skip
COLAB_VARIABLES = {
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    "UV_SYSTEM_PYTHON": "true",
    "PYTHONPATH": "/env/python",
    "COLAB_TPU_1VM": "",
}
# Stubs google.colab: `input` returns an empty string, and `upload` copies the next of `uploads`.
COLAB_STARTUP = """
import shutil, sys, types
import jax, matplotlib.pyplot, numpy, PIL.Image

uploads = {uploads!r}
colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
upload = lambda target: {{shutil.copy(uploads.pop(0), target): b""}}
colab.files = types.SimpleNamespace(upload=upload)
input = lambda prompt: print(prompt) or ""
"""


def read_notebook():
    return nbformat.read(REPOSITORY_ROOT / "notebooks" / "finetune.ipynb", as_version=4)


def install_colab_kernel(directory):
    uv = [find_uv_bin(), "--quiet"]
    python = directory / "venv" / "bin" / "python"
    subprocess.check_call([*uv, "venv", "--python", COLAB_PYTHON, directory / "venv"], cwd="/")
    torch_packages = re.findall(
        r"^torch.*", (REPOSITORY_ROOT / "constraints.txt").read_text(), re.MULTILINE
    )
    install = [*uv, "pip", "install", "--python", python, *COLAB_PACKAGES, *torch_packages]
    subprocess.check_call(install, cwd="/")
    specification = {
        "argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Colab",
        "language": "python",
        "env": COLAB_VARIABLES,
    }
    (directory / "kernels" / "colab").mkdir(parents=True)
    (directory / "kernels" / "colab" / "kernel.json").write_text(json.dumps(specification))


def archive_source(directory):
    """Returns the path of a zip of the working tree, with the layout of a GitHub download."""
    files = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=REPOSITORY_ROOT
    )
    for file in filter(
        Path.is_file, (REPOSITORY_ROOT / name for name in files.decode().splitlines())
    ):
        destination = directory / "swin-jax-main" / file.relative_to(REPOSITORY_ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, destination)
    return shutil.make_archive(directory, "zip", directory)


def test_notebook_runs_in_colab_kernel(tmp_path, monkeypatch):
    install_colab_kernel(tmp_path / "jupyter")
    (tmp_path / "content").mkdir()
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    write_image_directory(
        tmp_path / "site" / "flower_photos", ["daisy", "palace"], 20, size_range=(150, 400)
    )
    flowers = shutil.make_archive(tmp_path / "flowers", "gztar", tmp_path / "site")

    notebook = read_notebook()
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    settings = {"batch_size": 4, "epochs": 2, "data.workers": 1}  # workers are the GPU default
    parameters.source += f"\nFLOWERS = {'file://' + flowers!r}\nSETTINGS = {settings}"
    startup = COLAB_STARTUP.format(uploads=[archive_source(tmp_path / "source")])
    versions = "import importlib.metadata as m; print(m.version('numpy'), m.version('jax'))"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(startup))
    notebook.cells.append(nbformat.v4.new_code_cell(versions))

    nbclient.execute(notebook, cwd=tmp_path / "content", kernel_name="colab", timeout=900)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert "git URL or archive" in parameters.outputs[0].text
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4
    assert "Largest difference" in outputs[-2].text
    assert outputs[-1].text.split() == ["2.1.3", "0.7.2"]
    assert read_metric(tmp_path / "content" / "runs" / "notebook", "eval/top1")[-1] == (8, 1.0)


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Runs the setup cells. Returns a function that runs the first cell containing `text`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("IPython.core.magic.register_cell_magic", lambda function: function)
    sources = [cell.source for cell in read_notebook().cells if cell.cell_type == "code"]
    namespace = {"input": lambda prompt: "entered"}

    def run_cell(text, **variables):
        namespace.update(variables)
        exec(next(source for source in sources if text in source), namespace)
        return types.SimpleNamespace(**namespace)

    run_cell("# @param")
    run_cell("def run_command", jax_requirement="jax")
    return run_cell


@pytest.mark.parametrize(
    ("nvidia_smi", "tpu_flag", "expected"),
    [
        ("exit 9", "", "jax"),
        ("exit 9", "1", "jax[tpu]"),
        ("echo 580.82.07, 7.5", "", "jax[cuda13]"),
        ("echo 550.54.15, 8.0", "", "jax[cuda12]"),
        ("echo 580.82.07, 6.0", "", "jax[cuda12]"),
    ],
)
def test_jax_requirement_matches_accelerator(
    run_cell, tmp_path, monkeypatch, nvidia_smi, tpu_flag, expected
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("COLAB_TPU_1VM", tpu_flag)
    assert run_cell("def run_command").select_jax_requirement() == expected


def test_fetch_source_accepts_git_url_tar_archive_and_directory(run_cell, tmp_path):
    helpers = run_cell("def run_command")
    archive = tmp_path / "swin-jax.tar (1).gz"  # Colab's name for a duplicate upload
    subprocess.check_call(
        ["git", "archive", "--format=tar.gz", "-o", archive, "HEAD"], cwd=REPOSITORY_ROOT
    )
    assert helpers.is_archive("https://example.com/swin-jax.zip?dl=1")
    for location in (
        REPOSITORY_ROOT.as_uri(),
        f"git+{REPOSITORY_ROOT.as_uri()}@HEAD",
        str(archive),
        str(REPOSITORY_ROOT),
    ):
        assert (helpers.fetch_source(location) / "models" / "swin.py").is_file()


def test_run_command_unsets_tpu_library_path(run_cell, monkeypatch, capsys):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")  # importing jax on a TPU sets it
    helpers = run_cell("def run_command")
    helpers.run_command("sh", "-c", "echo ${TPU_LIBRARY_PATH:-unset}")
    assert capsys.readouterr().out == "unset\n"
    with pytest.raises(RuntimeError, match="false exited with 1"):
        helpers.run_command("false")


@pytest.mark.parametrize("origin", ["upload", "drive", "path"])
def test_data_cell_accepts_upload_drive_and_path(run_cell, tmp_path, monkeypatch, origin):
    write_image_directory(tmp_path / "finder" / "my photos", ["ant", "bee"], 4)
    (tmp_path / "finder" / "__MACOSX").mkdir()
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "finder")
    mounts = []
    colab = types.ModuleType("google.colab")
    colab.files = types.SimpleNamespace(upload=lambda target: {shutil.copy(archive, target): b""})
    colab.drive = types.SimpleNamespace(mount=mounts.append)
    monkeypatch.setitem(sys.modules, "google.colab", colab)

    variables = {
        "upload": {"PHOTOS": "upload"},
        "drive": {"PHOTOS": "drive"},
        "path": {"DATA": archive},
    }
    source = Path(run_cell("drive.mount", **variables[origin]).overrides["data.source"])
    if origin == "drive":
        assert (mounts, source) == (["/content/drive"], Path("/content/drive/MyDrive/entered"))
    else:
        assert (mounts, len(list(source.glob("[ab]*/*.jpg")))) == ([], 4)
