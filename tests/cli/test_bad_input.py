"""Bad input gets status 2 and a message naming the file, the place and the cause; OUT is left alone."""

import json
import random
import subprocess

import pytest

from graphopt._core.executable import find_program
from pir import Pir


def refusal(tool, *words):
    (tool.folder / "out.json").write_text("old")
    done = tool(*words, "out.json", status=2)
    assert (tool.folder / "out.json").read_text() == "old"
    assert done.stdout == ""
    return done.stderr


def native(op=None, **more):
    ops = [{"op": "f", "in": ["x"], "out": [{"name": "y", "type": "f32[2]"}]} | (op or {})]
    document = {
        "format": "graphopt",
        "version": 1,
        "inputs": [{"name": "x", "type": "f32[2]"}],
        "ops": ops,
        "outputs": ["y"],
    }
    return json.dumps(document | more).encode()


def typed(text):
    return native({"out": [{"name": "y", "type": text}]})


FILES = [
    (b"", "the file is empty"),
    (b'{"format": "graphopt", "version": 1,\n "ops": [1 2]}', "line 2, column"),
    (native()[:-20], "not valid JSON"),
    (b"[1]", "neither Paddle PIR JSON"),
    (b"[" * 100_000, "nested more than"),
    (b"\n\xb1\x02\x08\x00\x10\xff", ".pdmodel"),
    (b"PK\x03\x04\x00\x00", "if it is a .pt2, convert it"),
    (b'{"graph_module": {"graph": {}}}', "the graph of a .pt2 archive"),
    (b"\x08\x09\x12\x07pytorch\x1a\x052.13", "looks like ONNX"),
    (b"\n\xb1\x02\x08\x00\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", "older format; convert it"),
    (b"\x1f\x8b\x08", "compressed"),
    (native()[:-20], "cut short"),
    (native().replace(b'"op":', b'"op": "other", "op":'), 'the key "op" is given twice'),
    (native(version=2), "at version: this release reads version 1"),
    (native(ops={}), "at ops: expected a list, found an object"),
    (native(outputs=["z"]), "at outputs[0]: 'z' is not defined"),
    (native({"in": ["y"]}), "at ops[0].in[0]: 'y' is not defined before"),
    (native({"out": [{"name": "x", "type": "f32[2]"}]}), "at ops[0].out[0].name: 'x' is defined twice"),
    (native({"facts": {"pure": "yes"}}), "at ops[0].facts.pure: expected true or false"),
    (native({"facts": {"writes": [3]}}), "op 0 (f): the op's 'writes' fact names operand 3"),
    (native({"facts": {"seconds": -1}}), "at ops[0].facts.seconds"),
    (native({"op": "graphopt.copy", "in": []}), "op 0 (graphopt.copy): the op needs an operand"),
    (typed("float[2]"), "at ops[0].out[0].type: unknown element type 'float'"),
    (typed("f32[-1]"), "negative"),
    (typed("f32[2,]"), "is not a number"),
    (typed("f32[4294967296,4294967296]"), "larger than"),
]


@pytest.mark.parametrize(("content", "message"), FILES, ids=[message for _, message in FILES])
def test_bad_files(tool, content, message):
    (tool.folder / "in.json").write_bytes(content)
    error = refusal(tool, "in.json")
    assert error.startswith("graphopt: error: in.json: ")
    assert message in error


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda op: op["I"][0].update({"%": 9999}), "I[0].%: value %9999 is not defined"),
        (lambda op: op["O"][0].update({"%": 1}), "O[0].%: value %1 is defined twice"),
        (lambda op: op["O"][0].pop("TT"), 'O[0]: the key "TT" is missing'),
        (
            lambda op: op["O"][0]["TT"]["D"][1].append("2"),
            'O[0].TT.D[1][2]: expected a whole number, found "2"',
        ),
    ],
)
def test_bad_pir(tool, testdata, damage, message):
    program = Pir(testdata / "paddle" / "mlp.json")
    op = program.find("matmul")[0]
    damage(op)
    program.write(tool.folder / "in.json")
    assert f"in.json: at program.regions[0].blocks[0].ops[{program.ops.index(op)}].{message}" in refusal(
        tool, "in.json"
    )


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--passes=recompute{checkpoints=nothing}", "mlp.json: recompute: checkpoints: 'nothing' matches no"),
        ("--passes=recompute{segments=Conv*}", "segments: 'Conv*' matches the scope of no forward op"),
        ("--passes=recompute{segments=marked}", "no marked segment"),
        ("--passes=recompute{segments=Dense,Linear}", "is in two of them"),
        ("--passes=recompute{exclude=conv2d}", "exclude: 'conv2d' matches no"),
        ("--passes=recompute{every=0}", "at least 1"),
        ("--passes=recompute{every=2 checkpoints=gelu}", "only one of"),
        ("--passes=auto-recompute{recomputable_ops=conv2d}", "no forward op is any of conv2d"),
        ("--passes=auto-recompute{aggressive}", "belongs to policy=fusion"),
        ("--passes=recompute,offload{values=%99999}", "offload: values: '%99999' matches no"),
        ("--passes=dgc{rampup_step=0}", "at least 1"),
        ("--passes=dgc{sparsity=99.9}", "at most 1"),
        ("--passes=dgc{nranks=0}", "nranks: the value must be from 1"),
        ("--dim=batch=8", "no dynamic dimension 'batch'"),
        ("--dim=batch", "not NAME=SIZE"),
        ("--flops=0", "from 1 to"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_bad_usage(tool, testdata, word, message):
    assert message in refusal(tool, word, testdata / "paddle" / "mlp.json")


@pytest.mark.parametrize("name", ["model", "model/", "model/inference", "model/inference.pdiparams"])
def test_another_name_of_an_export_leads_to_its_program(tool, name):
    (tool.folder / "model").mkdir()
    for suffix in ("json", "pdiparams"):
        (tool.folder / "model" / f"inference.{suffix}").write_text("{}")
    assert "did you mean 'model/inference.json'?" in refusal(tool, name)


def test_missing_files_and_arguments(tool):
    assert "in.json: cannot read it: No such file" in refusal(tool, "in.json")
    assert "Is a directory" in refusal(tool, ".")
    assert "put quotes around" in refusal(tool, "--passes=fit{budget=1MiB", "tile}", "in.json")
    assert "expected IN and OUT" in tool(status=2).stderr
    assert "expected A and B" in tool("verify", "a.json", status=2).stderr


@pytest.mark.parametrize("name", ["recompute", "auto-recompute", "offload", "dgc", "seed-dropout"])
def test_a_pass_that_changes_nothing_says_why(tool, name):
    (tool.folder / "in.json").write_bytes(native())
    headline, reason, *_ = tool(f"--passes={name}", "in.json", "out.json").stdout.splitlines()
    assert headline == f"{name}: no change"
    assert reason.startswith("  ") and len(reason.split()) > 4


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("name", ["paddle/mlp.json", "graphopt/v1.json"])
def test_damage_anywhere_is_refused_or_harmless(testdata, name):
    text = (testdata / name).read_text().replace("[n", "[64").replace("*n", "*64")
    statuses = []
    for seed in range(300):
        chance, document = random.Random(seed), json.loads(text)
        spots = list(places(document))
        if seed % 2:  # names and value ids decide the most
            spots = [(node, key) for node, key in spots if key in ("#", "%", "op", "in") and "D" not in node]
        node, key = chance.choice(spots)
        twins = [other[key] for other, same in spots if same == key]
        node[key] = chance.choice([None, 0, -1, 2**63, 1.5, "", [], {}, *chance.choices(twins, k=12)])
        ranks = "" if name.startswith("paddle") else "nranks=1"  # the sample's optimizer is not the bridge's
        passes = f"--passes=recompute,auto-recompute,offload,dgc{{clip_norm=1 {ranks}}}"
        command = [find_program(), passes, "-", "-"]
        done = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
        assert done.returncode in (0, 2), (seed, done.stderr)
        statuses.append(done.returncode)
    assert min(statuses.count(0), statuses.count(2)) >= 20  # so that damage reaches the passes too


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("verify IN IN --run --tolerance=nan", "'nan' is not a number"),
        ("IN out.json --budget-share=nan", "'nan' is not a number"),
        ("stats IN --network-latency=inf", "'inf' is not a number"),
        ("stats IN --top=-1", "'-1' is not a whole number"),
        ("run IN --steps=0", "'0' is not a whole number from 1"),
        ("run IN --seed=99999999999999999999999", "is not a whole number"),
        ("run IN --tolerance=1", "for comparing with --expect"),
        ("stats IN --max-overhead=10", "would be 1000%"),
        ("--passes=fit{budget=0.5} IN out.json", "not a whole number of bytes"),
        ("--json stats IN", "'stats' must come first"),
        ("diff IN IN --json --format=dot", "conflict"),
        ("--passes=dce --explain=nothing IN out.json", "--explain: 'nothing' matches"),
    ],
)
def test_a_flag_is_never_misread_or_ignored(tool, testdata, command, message):
    words = [testdata / "paddle" / "mlp.json" if word == "IN" else word for word in command.split()]
    assert message in tool(*words, status=2).stderr


def test_a_misspelt_fact_is_an_error(tool, testdata):
    text = (testdata / "graphopt" / "v1.json").read_text().replace('"writes"', '"write"')
    error = tool("stats", "-", input=text, status=2).stderr
    assert "facts.write: there is no such fact; did you mean 'writes'?" in error


def test_a_manifest_or_a_profile_is_no_program(tool, testdata):
    tool("--passes=split", testdata / "paddle" / "mlp.json", "out.json")
    assert "the manifest of a split" in tool("stats", "out.manifest.json", status=2).stderr
    assert "give it to --profile" in tool("stats", testdata / "profiles" / "v1.json", status=2).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "momentum=5",
        "momentum=1",
        "nesterov momentum=0",
        "lr=1e39",
        "kind=adamw epsilon=0",
        "kind=adamw beta2=1",
    ],
)
def test_an_optimizer_that_cannot_train_is_refused(tool, testdata, setting):
    tool.rewrite("split{inference}", testdata / "paddle" / "mlp.json", "forward.json")
    name = setting.removeprefix("kind=adamw ").split()[0].split("=")[0]
    assert (
        f"optimizer: {name}: "
        in tool(f"--passes=backward,optimizer{{{setting}}}", "forward.json", "out.json", status=2).stderr
    )
