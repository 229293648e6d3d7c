from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "find_a_circuit.ipynb"


def test_the_notebook_runs_and_each_object_shows_itself(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = {cell.source.splitlines()[-1]: cell.outputs[-1].data for cell in cells}
    assert [("image/png" in data) for data in shown.values()] == [
        "cp.plot" in last for last in shown
    ]
    assert "<iframe" in shown["patterns"]["text/html"]
    assert (
        "has a circuit" in shown["circuit"]["text/html"] and "<img" in shown["circuit"]["text/html"]
    )
    assert {path.name for path in tmp_path.iterdir()} == {"circuit.html", "circuit.pdf"}
