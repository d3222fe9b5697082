"""DDP through `distrib_ctx`, with two real processes. One test, since starting them is the slow part."""

from tests.runtime.learners import assert_identical
from tests.runtime.ranks import run_on_two_ranks


def test_all_ranks_decide_together(tmp_path):
    first, second = run_on_two_ranks("tests.runtime.callbacks.two_ranks", tmp_path)
    for name, outcome in first.items():
        assert_identical(outcome["weights"], second[name]["weights"])  # this also fails on a NaN
        assert [i.headline for i in outcome["incidents"]] == [i.headline for i in second[name]["incidents"]]
        assert second[name]["log"] == ""

    def same_training(name, other):
        assert_identical(*([first[one]["weights"], first[one]["losses"]] for one in (name, other)))

    same_training("healthy", "unguarded")
    added = [
        first[name]["collectives"] - first["unguarded"]["collectives"] for name in ("healthy", "shorter")
    ]
    assert (
        added[0] - added[1]
        == 1 + first["unguarded"]["collectives"] - first["without second batch"]["collectives"]
    )

    for name, phase in (("input", "input"), ("gradient", "backward")):
        same_training(name, "without second batch")
        (incident,) = first[name]["incidents"]
        assert (incident.batch, incident.ranks) == (1, (1,)) and "on rank 1" in first[name]["log"]
        assert (incident.diagnosis.phase, incident.diagnosis.rows, incident.diagnosis.items) == (
            phase,
            (2,),
            (42,),
        )
    assert len(list((tmp_path / "incidents").iterdir())) == 1
    assert [incident.ranks for incident in first["gradient, past the budget"]["incidents"]] == [(0,), (1,)]
    assert "on rank 1" in first["raise"]["error"] and first["raise"]["error"] == second["raise"]["error"]
    assert [incident.ranks for incident in first["collective in the loss"]["incidents"]] == [(1,)]
    assert [incident.action for incident in first["rollback"]["incidents"]] == ["rollback"]

    same_training("too few rows", "without second batch")
    assert (first["uneven rows"]["dropped"], second["uneven rows"]["dropped"]) == ([], [33, 34, 35, 36, 37])
