"""Parameters, from the command line to the notebook and its provenance."""

import json
from pathlib import Path

import pytest

import opstudy
from opstudy import cli
from opstudy.analysis.conditions import as_typed
from opstudy.run import parameters


def parse(declaration, text):
    return parameters.declared_in(Path("mine.ipynb"), f"x{declaration}")["x"].parse("x", text)


@pytest.mark.parametrize(
    ("declaration", "text", "value"),
    [
        ("= (1, 2)", "(8,16)", (8, 16)),
        ("= (1, 2)", "[8, 16, 32]", (8, 16, 32)),
        ("= (1, 2)", "8,16", (8, 16)),
        ("= (1, 2)", "(8,)", (8,)),
        ("= (0.9, 0.99)", "(0,1)", (0.0, 1.0)),
        ("= ('a', 1)", "(b,2)", ("b", 2)),
        (": tuple[str, int] | None = None", "(1,2)", ("1", 2)),
        (": tuple[int, ...] = ()", "()", ()),
        ("= [[1]]", "[[1,2],[3,4]]", [[1, 2], [3, 4]]),
        ("= [[1]]", "[1,2],[3,4]", [[1, 2], [3, 4]]),
        ("= [(1, 2)]", "[[1,2], (3,4)]", [(1, 2), (3, 4)]),
        (": list[list[str]] = []", "[[a,b],[2x3]]", [["a", "b"], ["2x3"]]),
        ("= []", "[[1,2],a,'3',null]", [[1, 2], "a", "3", None]),
        ("= {1, 2}", "{3,4}", {3, 4}),
        ("= {'a'}", "{b}", {"b"}),
        ("= {'a'}", "{}", set()),
        ("= {'lr': 0.1}", '{"lr": 1, "name": "a,b:c", "on": true}', {"lr": 1, "name": "a,b:c", "on": True}),
        (": dict[int, tuple[int, ...]] = {}", "{1:(2,3), 4:[5]}", {1: (2, 3), 4: (5,)}),
        ("= None", "(8,16)", (8, 16)),
        ("= None", "{a:[b,c]}", {"a": ["b", "c"]}),
        ("= None", "False", False),
        ("= None", "[a-z]", "[a-z]"),
        ("= None", "0x10", "0x10"),
        ("= None", "Infinity", float("inf")),
        ("= ''", "(8,16)", "(8,16)"),
        ("= [1]", "8", [8]),
        ("= [1]", "['8', 16", [8, 16]),
        ("= [[1]]", "[[]]", [[]]),
        ("= ['a']", "[64x512, 8]", ["64x512", "8"]),
        ("= ['a']", "['a,b', \"c\"]", ["a,b", "c"]),
        ("= ['a']", "[it's, Bob's, price (USD, :-(]", ["it's", "Bob's", "price (USD", ":-("]),
        ("= ['a']", "(none)", ["(none)"]),
    ],
)
def test_a_value_takes_the_declared_type_and_survives_being_written_again(declaration, text, value):
    parsed = parse(declaration, text)
    assert (parsed, parameters.as_source(parsed)) == (value, parameters.as_source(value))
    assert parse(declaration, as_typed(parsed)) == eval(parameters.as_source(parsed)) == value
    assert json.loads(json.dumps(parameters.as_json(parsed))) == parameters.as_json(value)


@pytest.mark.parametrize(
    ("declaration", "text", "wanted"),
    [
        ("= (1, 2)", "(8,a)", "a tuple such as (a,b), each item a whole number"),
        ("= (1, 2)", "(8,16", "a tuple"),
        (": tuple[int, int] = (1, 2)", "(1,2,3)", "a tuple of 2"),
        ("= [[1]]", "[[1,2],[3,4]", "each item a list"),
        ("= [1]", "[[1,2],[3,4]]", "each item a whole number"),
        ("= [1]", "[8 16]", "a list"),
        ("= [1]", "[8,,16]", "a list"),
        ("= [1]", "", "a list"),
        ("= [1]", "[]", "a list"),
        (": set = {1}", "{[1]}", "a set"),
        ("= {}", "{a}", "a dict"),
    ],
)
def test_a_value_of_another_type_is_refused(declaration, text, wanted):
    with pytest.raises(opstudy.UsageError) as refusal:
        parse(declaration, text)
    assert wanted in str(refusal.value)


def test_spaces_inside_brackets_do_not_split_a_setting():
    settings = ["a=(8, 16)", "b=[[1, 2], [3, 4]]", "c={x: 1}", "d=(sic", "e=[8 16]"]
    assert parameters.split_settings(" ".join(settings)) == settings


@pytest.mark.slow
def test_collections_reach_the_notebook_and_the_run_resumes(notebook):
    cells = [
        "assert (shape, shapes, tags) == ((8, 16), [[1, 2], [3, 4]], {'c', 'd'})",
        "import opstudy\nstudy = opstudy.Study('mine', run_dir)\nstudy.conclude('Done.')\nstudy.save()",
    ]
    declared = "shape = (1, 2)\nshapes = [[1]]\ntags = {'a'}\nkept = {'b', 'a'}\nodd = {1: b'x', (2, 3): 1j}"
    command = ["report", notebook("mine", *cells, parameters=declared), "--run", "r"]
    command += ["--params", "shape=(8, 16) shapes=[[1,2],[3,4]] tags={d,c}"]
    assert cli.main(command) == cli.main(command) == 0
    facts = opstudy.load("r").studies["mine"].facts
    assert facts["parameters"]["kept"] == ["a", "b"]
    assert facts["command"][-5::2] == ["shape=(8,16)", "shapes=[[1,2],[3,4]]", "tags={c,d}"]
