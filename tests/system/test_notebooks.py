"""The notebooks run from top to bottom, and draw their results."""

import re

import nbclient
import nbformat
import pytest
from helpers import ROOT
from jupyter_client import KernelManager

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kernel():
    """A kernel shared by all notebooks, since the imports take longer than their cells."""
    manager = KernelManager()
    manager.start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(kernel, path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset_selective -f ^[^_]\n%cd -q {tmp_path}"))
    client = nbclient.NotebookClient(notebook, km=kernel, timeout=400)
    client.execute(cleanup_kc=False)
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    # tqdm asks for the widgets that a full Jupyter has.
    assert set(re.findall(r"\w+Warning", "".join(output.get("text", "") for output in outputs))) <= {"TqdmWarning"}
