import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from jitcount.cli import main
from jitcount.cli.inputs import parse_shape

MODELS = """
import torch
from torch import nn
from tests.models import shared_model, spiking_model, with_mystery

print("a noisy import")

def linear(width=6):
    return nn.Linear(4, width)

def with_inputs():
    return linear(), torch.rand(3, 4)

class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Embedding(9, 4), linear()

    def forward(self, ids, mask, repeats=1):
        return self.fc(self.table(ids)[mask].repeat(repeats, 1))
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_nets.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, *more, code=0):
        try:
            returned = main([*line.split(), *more])
        except SystemExit as exit:
            returned = exit.code
        out, err = capsys.readouterr()
        assert returned == code, err
        return err.replace("a noisy import\n", "") if code else out

    return run


def macs(output):
    return json.loads(output)["rows"][0]["macs"]


@pytest.mark.parametrize(
    "text", ["2x3x4", "2,3,4", "(2, 3, 4)", "[2,3,4,]", " 2 X 3 × 4", "2 3 4", "torch.Size([2, 3, 4])"]
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (2, 3, 4)


def test_targets_and_inputs(cli):
    assert macs(cli("run my_nets.py:linear --input 5x4 -f json")) == 120
    assert macs(cli("run my_nets:linear --input 2 5 4 --model-arg width=2 -f json")) == 80
    assert macs(cli("run my_nets.py:with_inputs -f json")) == 72
    assert macs(cli("run my_nets.py:Tokens -i 2x5:int64 -i mask=2x5:bool --arg repeats=3 -f json")) == 720
    assert "bfloat16[5, 4]" in cli("run my_nets.py:linear -i 5x4 --dtype bf16")


def test_real_inputs_and_the_caveat_for_random_ones(cli):
    np.save("eye.npy", np.eye(4))
    torch.save({"input": torch.eye(4)}, "eye.pt")
    for name in ("eye.npy", "eye.pt"):
        output = cli(f"run my_nets.py:linear -i {name} -m synops --crossbar-size 2 --crossbar-set adc_pj=1")
        assert "24 SynOps" in output and "2×2 RRAM" in output and "random input" not in output
    assert "random input" in cli("run my_nets.py:spiking_model -i 1x3x6x6 --crossbar --save run.json")
    assert "random input" in cli("show run.json --synaptic-energy")


def test_a_training_step(cli):
    (root,) = json.loads(cli("run my_nets.py:linear -i 5x4 --train --optimizer sgd -m flops -f json"))["rows"]
    assert [root[phase] for phase in ("forward", "backward", "optimizer")] == [270 + 30, 240 + 30, 2 * 30]


def test_show(cli):
    assert cli("run my_nets.py:shared_model -i 5x4 --save run.json.gz") == cli("show run.json.gz")
    assert "right,Sequential,16,80,0.5," in cli("show run.json.gz -m macs --ancestor-mode caller -f csv")
    assert "| right" in cli("show run.json.gz --ancestor-mode compare -f markdown")
    assert "Does not fit" in cli("show run.json.gz --budget 1 --roofline 1e12,1e9")
    assert list(json.loads(cli("show run.json.gz --ops --timeline -f json"))) == ["ops", "timeline"]
    assert cli("show run.json.gz --html").startswith("<!doctype html>")
    cli("show run.json.gz --html page.html --output table.txt")
    assert "left.0" in Path("page.html").read_text() and "left.0" in Path("table.txt").read_text()


def test_the_gate(cli):
    for width in (20, 21):
        cli(f"run my_nets.py:linear -i 5x4 --model-arg width={width} --save {width}.json")
    cli("run my_nets.py:with_mystery -i 5x4 --save odd.json")
    assert "+5.00%" in cli("diff 20.json 21.json --fail-above 5%")
    assert "macs grew by 5.00%" in cli("diff 20.json 21.json --fail-above 4.9% -m macs", code=1)
    assert "-4.76%" in cli("diff 21.json 20.json --fail-above 0")
    assert "incomplete: macs, flops" in cli("diff odd.json odd.json --fail-above 5%", code=3)
    assert "percentage" in cli("diff 20.json 21.json --fail-above 0.05", code=2)


def test_the_cache_is_listed_and_cleared(cli):
    cli("run my_nets.py:linear -i 5x4 --cache kept")
    Path("kept/notes.json.gz").write_text("mine")
    assert "float32[5, 4]" in cli("cache list kept")
    assert "Removed 1" in cli("cache clear kept") and [path.name for path in Path("kept").iterdir()] == [
        "notes.json.gz"
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run my_nets.py:linaer -i 4", "did you mean 'linear'"),
        ("run missing.py:net -i 4", "no file missing.py"),
        ("run missing.package:net -i 4", "No module named"),
        ("run resnet -i 4", "package.module:factory"),
        ("run os:getcwd -i 4", "not a torch.nn.Module"),
        ("run my_nets.py:linear", "needs an input"),
        ("run my_nets.py:linear -i 5xx4", "cannot read the input"),
        ("run my_nets.py:linear -i 0x4", "above 0"),
        ("run my_nets.py:linear -i 5x4:flaot32", "did you mean 'float32'"),
        ("run my_nets.py:linear -i 5x3", "float32[5, 3]"),
        ("run my_nets.py:linear -i 5x3 --train", "float32[5, 3]"),
        ("run my_nets.py:linear -i module.pt", "more than plain tensors"),
        ("run my_nets.py:linear -i 4 --save my_nets.py", "would overwrite"),
        ("run my_nets.py:with_mystery -i 4 --strict", "mystery"),
        ("run my_nets.py:linear -i 4 -m mac", "did you mean 'macs'"),
        ("run my_nets.py:linear -i 4 --budget lots", "--budget"),
        ("show my_nets.py", "not a jitcount report"),
        ("show nothing.json", "No such file"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_gets_one_line(cli, line, message):
    torch.save(torch.nn.ReLU(), "module.pt")
    (error,) = cli(line, code=2).splitlines()
    assert message in error


def test_demo(cli):
    output = cli("demo")
    assert "MMACs" in output and "SpikeSim" in output and "*" not in output


def test_offline_commands_do_not_import_torch():
    code = "import sys; from jitcount.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    saved = "tests/data/version-1.json"
    for arguments in (
        ["show", saved, "--crossbar", "--html"],
        ["diff", saved, saved],
        ["cache", "list", "tests"],
    ):
        subprocess.run(
            [sys.executable, "-c", code, *arguments],
            check=True,
            cwd=Path(__file__).parents[1],
            capture_output=True,
        )


@pytest.mark.peers
def test_library_targets(cli):
    import transformers

    assert round(macs(cli("run timm:resnet50 -f json")) / 1e9, 3) == 4.089
    shape = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 99,
    }
    transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"]).save_pretrained("llama")
    per_token = 4 * 32 * 32 + 3 * 32 * 48 + 2 * 7 * 32 + 32 * 99
    assert macs(cli("run hf:llama -i 1x7 -f json --cache kept")) == 7 * per_token
    assert len(list(Path("kept").iterdir())) == 1
    step = json.loads(cli("run hf:llama -i 1x7 --train --metric macs -f json"))["rows"][0]
    scores_again = 7 * 32  # fused attention's backward makes them anew
    assert step["macs_forward"] == 7 * per_token
    assert step["macs_backward"] == 7 * (2 * per_token + scores_again)
