"""Files that released versions wrote open whole, and the way to a next version works."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest

import jitcount
from jitcount.saved import files, version2, versions

# write.py there shows the models. Most are Linear(4, 6), ReLU, Linear(6, 2) on five rows.
VERSION_1 = Path(__file__).parent / "data/version-1"
ROWS, INNER, HIDDEN, OUTER = 5, 4, 6, 2
FIRST_MACS, SECOND_MACS = ROWS * INNER * HIDDEN, ROWS * HIDDEN * OUTER
PARAMETERS = (INNER + 1) * HIDDEN + (HIDDEN + 1) * OUTER


def text_of(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@pytest.mark.parametrize("path", sorted(VERSION_1.glob("*.json*")), ids=lambda path: path.name)
def test_loading_and_saving_changes_no_byte(path, tmp_path):
    jitcount.load(path).save(tmp_path / path.name)
    assert text_of(tmp_path / path.name) == text_of(path)


@pytest.mark.parametrize(
    ("name", "engine", "operator"),
    [
        ("jit.json", "jit", "linear"),
        ("compressed.json.gz", "jit", "linear"),
        ("dispatch.json", "dispatch", "addmm"),
    ],
)
def test_a_forward_pass(name, engine, operator):
    analysis = jitcount.load(VERSION_1 / name)
    assert (analysis.engine, analysis.weightless, analysis.is_complete()) == (engine, True, True)
    biases = ROWS * (HIDDEN + OUTER)
    assert analysis.by_operator() == {
        operator: 2 * (FIRST_MACS + SECOND_MACS) + biases,
        "relu": ROWS * HIDDEN,
    }
    assert analysis.parameter_counts()[""] == PARAMETERS
    timeline = analysis.peak_memory()
    assert timeline.peak_bytes == 2 * 4 * ROWS * HIDDEN  # the ReLU's input and output
    assert (timeline.parameter_bytes, timeline.input_bytes) == (4 * PARAMETERS, 4 * ROWS * INNER)


@pytest.mark.parametrize("name", ["training.json", "functions.json", "totals.json"])
def test_a_training_step(name):
    step = jitcount.load(VERSION_1 / name)
    backward = FIRST_MACS + 2 * SECOND_MACS  # the input needs no gradient
    assert step.metric("macs").by_phase() == {
        "forward": FIRST_MACS + SECOND_MACS,
        "backward": backward,
        "optimizer": 0,
    }
    assert step.metric("macs").total("2") == 3 * SECOND_MACS
    assert step.by_phase()["optimizer"] == 2 * PARAMETERS  # a first step only copies into the momentum


def test_function_calls_take_new_handles():
    step = jitcount.load(VERSION_1 / "functions.json")
    step.set_op_handle("torch.nn.functional.linear", lambda inputs, outputs: {"mine": outputs[0].numel})
    assert step.by_operator()["mine"] == ROWS * (HIDDEN + OUTER)


def test_work_outside_torch():
    assert jitcount.load(VERSION_1 / "unseen.json").unsupported_ops() == {"external::unseen_kernel": 1}


def test_spikes():
    """Three spikes in two rows reach three neurons, which fire in those rows and reach two more."""
    analysis = jitcount.load(VERSION_1 / "spikes.json")
    assert analysis.by_module() == {"": 21, "0": 3 * 3, "1": 0, "2": 6 * 2}
    assert analysis.synaptic_energy().energy_pj == pytest.approx(21 * 0.9)
    assert analysis.synaptic_energy(convention="neurobench").accumulates == 9 + 4  # two weights are not zero
    stage = analysis.crossbar(jitcount.CrossbarConfig(size=2)).stages["0"]
    assert (stage.active_row_count_by_tile, stage.active_patch_tile_count) == ([2, 1], 3)


def test_handles_and_settings():
    analysis = jitcount.load(VERSION_1 / "handle.json")
    assert analysis.by_operator() == {"rows": 0.5 * ROWS}
    assert analysis.metric("macs").total() == FIRST_MACS
    assert "ancestors by caller" in str(analysis.report())
    with pytest.raises(jitcount.JitcountError, match="strict"):
        analysis.metric("macs").clear_op_handles().total()


def test_an_incomplete_run():
    analysis = jitcount.load(VERSION_1 / "incomplete.json")
    assert analysis.unsupported_ops() == {"samples::mystery": 1}
    assert analysis.metric("macs").total() == ROWS * 4 * 4
    assert not analysis.metric("memory").is_complete()
    assert "another thread" in str(analysis.report())


def test_an_old_file_passes_through_each_migration(monkeypatch, tmp_path):
    class Version3(version2.Document):
        history: tuple[str, ...] = ()

    class Version4(Version3):
        pass

    def upgrade_to(kind):
        def upgrade(old):
            fields = msgspec.structs.asdict(old)
            fields["run"] = msgspec.structs.replace(old.run, notes=[*old.run.notes, kind.__name__])
            return kind(**fields)

        return upgrade

    def notes_of(path):
        return json.loads(jitcount.load(path).report().to_json())["notes"]

    for number, kind in ((3, Version3), (4, Version4)):
        monkeypatch.setitem(versions.VERSIONS, number, versions.Version(kind, upgrade_to(kind)))
    assert notes_of(VERSION_1 / "jit.json") == ["Version3", "Version4"]

    # Each version is read by its own structs: the third has a field that the first refuses.
    document = json.loads((VERSION_1 / "jit.json").read_text())
    (tmp_path / "3.json").write_text(json.dumps({**document, "version": 3, "history": []}))
    assert notes_of(tmp_path / "3.json") == ["Version4"]
    (tmp_path / "1.json").write_text(json.dumps({**document, "history": []}))
    with pytest.raises(jitcount.JitcountError, match="history"):
        jitcount.load(tmp_path / "1.json")


@pytest.mark.parametrize(("field", "value"), [("tallies", {"selected": 3}), ("precision", "tf32")])
def test_a_new_field_makes_a_file_of_version_2(field, value, tmp_path):
    graph, settings, _ = files.load(VERSION_1 / "jit.json")
    assert all(getattr(kernel, field) is None for kernel in graph.kernels)
    setattr(graph.kernels[1], field, value)
    files.save(tmp_path / "2.json", graph, settings)
    document = json.loads((tmp_path / "2.json").read_text())
    assert document["version"] == 2
    loaded = files.load(tmp_path / "2.json").graph
    assert [getattr(kernel, field) for kernel in loaded.kernels[:3]] == [None, value, None]

    (tmp_path / "1.json").write_text(json.dumps({**document, "version": 1}))
    with pytest.raises(jitcount.JitcountError, match=field):
        jitcount.load(tmp_path / "1.json")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tallies": {"selected": -1}}, "tallies"),
        ({"tallies": {"selected": 0.5}}, "tallies"),
        ({"precision": "int3"}, "precision"),
        ({"tallies": {"selected": 1}}, "is no kernel"),
        ({"precision": "tf32"}, "is no kernel"),
    ],
)
def test_damaged_fields_of_version_2(fields, problem, tmp_path):
    document = json.loads((VERSION_1 / "jit.json").read_text())
    document["version"] = 2
    document["ops"][0].update(fields)  # the traced `linear`
    (tmp_path / "2.json").write_text(json.dumps(document))
    with pytest.raises(jitcount.JitcountError, match=problem):
        jitcount.load(tmp_path / "2.json")
