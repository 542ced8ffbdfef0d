import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_without_outputs_and_runs_in_an_empty_folder(path, tmp_path, preloaded):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=600, startup_timeout=180, kernel_name="python3").execute(
        cwd=str(tmp_path)
    )
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbformat.write(notebook, tmp_path / path.name)
