"""`graftax inspect` and `diff` read PyTorch's files, and run no code from them."""

import pytest
import torch

import graftax as gx


def test_a_run_s_step_rates_and_faults_are_found(tmp_path):
    model = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25)
    for _ in range(3):
        model(torch.ones(3).bfloat16()).sum().backward()
        optimizer.step()
    run = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "name": "a"}
    torch.save(run, tmp_path / "a.pt")
    run["optimizer"]["state"][1]["exp_avg_sq"][0] = -1
    torch.save(run, tmp_path / "b.pt")

    report = gx.checkpoint.describe(tmp_path / "b.pt", values=True)
    assert report.title.endswith("step 3; likely Adam or AdamW")
    assert "lr=0.25" in report.notes[0]
    assert report.notes[-1] == "A negative second moment in optimizer/state/exp_avg_sq/1."
    assert next(row for row in report.rows if row[0].endswith("/exp_avg"))[2:4] == ["2", "16 B"]
    rows = gx.checkpoint.diff(tmp_path / "a.pt", tmp_path / "b.pt").rows
    assert [row[2] for row in rows] == ["optimizer/state/1/exp_avg_sq"]

    (tmp_path / "cut.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:900])
    with pytest.raises(gx.surgery.SurgeryError, match="cut short"):
        gx.checkpoint.describe(tmp_path / "cut.pt")


def test_code_in_a_file_is_not_run(tmp_path):
    class Mkdir:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save({"x": Mkdir()}, tmp_path / "a.pt")
    with pytest.raises(gx.surgery.SurgeryError, match="could run code"):
        gx.checkpoint.describe(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()
