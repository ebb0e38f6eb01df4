"""Plans as files, and plans that a user hands in, with the recovery that they may need."""

import json
from pathlib import Path

import pytest
import torch
from search_cases import Tagger, error_on, forms, give_rank, optimize, sequences
from torch.nn.functional import cross_entropy

import leanlstm
from leanlstm import Plan, Recipe
from leanlstm.core.format.container import FormatError
from leanlstm.core.plan import Choice

VERSION_1 = Path(__file__).parents[1] / "data" / "plan-version-1.json"


def test_a_plan_of_version_1_opens_whole():
    plan = Plan.load(VERSION_1)
    assert plan.maps == {
        "lstm.l0.input": Choice(table=True),
        "lstm.l0.recurrent": Choice("int8", 16, shared=True),
        "lstm.l1.input": Choice("int8", 16, shared=True),
        "lstm.l1.recurrent": Choice("float16", 24, "cp"),
        "head": Choice("int8", 8, exact=32),
    }
    assert plan.measured == {"notes": ["kept as it is"]}


def test_a_saved_plan_can_be_edited_and_followed(tmp_path):
    model, samples, path = Tagger(), sequences(), tmp_path / "plan.json"
    found = optimize(model, samples, max_error=0.05, techniques=["precision"]).plan
    found.save(path)
    assert Plan.load(path) == found

    content = json.loads(path.read_text())
    content["maps"]["lstm.l0.input"]["precision"] = "float16"
    path.write_text(json.dumps(content))
    result = leanlstm.optimize(model, samples, plan=path, max_error=0.05, minutes=0.1)
    assert forms(result) == {"lstm.l0.input": "float16", "lstm.l0.recurrent": "int8"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_opens_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == Plan.load(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 99', "upgrade leanlstm"),
        ('"leanlstm-plan"', '"other"', '"format"'),
        ('"rank": 24', '"rnak": 24', "did you mean 'rank'"),
        ('"rank": 24', '"rank": 0', "lstm.l1.recurrent: rank must be a whole number"),
        ('"rank": 24', '"rank": 24, "rank": 8', "'rank' is given twice"),
        ('"rank": 24', '"rank": NaN', "NaN"),
        ('"rank": 24', '"rank": 24,,', "line"),
        ('"float16"', '"half"', "precision must be one of"),
    ],
)
def test_a_mistake_in_a_plan_file_is_named(tmp_path, old, new, words):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(FormatError, match=f"plan.json.*{words}"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("name", "choice", "words"),
    [
        ("lstm.l0.recurent", Recipe(), "did you mean 'lstm.l0.recurrent'"),
        ("lstm.l0.recurrent", Recipe(rank=48), "a matrix of 192 x 48 is no smaller"),
        ("lstm.l0.recurrent", Choice(rank=8, shared=True), "no other matrix reads the same h"),
        ("lstm.l0.recurrent", Choice(exact=4), "only a linear layer can have exact outputs"),
        ("lstm.l0.input", Choice(table=True), "rows of a small embedding"),
    ],
)
def test_an_impossible_plan_is_refused(name, choice, words):
    with pytest.raises(ValueError, match=words):
        optimize(Tagger(), sequences(), plan=Plan({name: choice}))


def test_a_plan_over_budget_is_not_used():
    model = Tagger()
    with pytest.warns(UserWarning, match="The plan was not used, as it is over budget"):
        result = optimize(model, sequences(3), plan=Plan({"lstm.l0.input": Recipe(rank=1)}))
    assert error_on(sequences(), result.model, model) < 1e-5


@pytest.mark.parametrize("labelled", [False, True], ids=["samples", "labels"])
@pytest.mark.parametrize("decomposition", ["svd", "cp"])
def test_recovery_brings_a_plan_within_a_budget_that_it_missed(labelled, decomposition):
    model, samples = Tagger(), sequences(30, batch=8)
    with torch.no_grad():
        model.lstm.weight_hh_l0 *= 3
        train = [(x, model(x).argmax(-1)) for x in samples[:10]]
    options = {"train": train, "loss": lambda y, target: cross_entropy(y.mT, target)} if labelled else {}
    plan = Plan({"lstm.l0.recurrent": Recipe("int8", 8, decomposition)})
    untrained = optimize(model, samples, plan=plan, max_error=1).plan.measured["held_back"]["error"]

    result = optimize(model, samples, plan=plan, max_error=0.85 * untrained, **options)
    assert result.plan.measured["recovered"]
    assert forms(result)["lstm.l0.recurrent"] == f"int8 {decomposition} 8"
    assert error_on(sequences(batch=8), result.model, model) < 0.9 * untrained


def test_a_preview_keeps_the_best_logits_exact_and_restores_to_the_exact_layer():
    model = Tagger(outputs=1024)
    give_rank(model.head.weight, 8, noise=0.05)
    plan = Plan({"head": Choice("int8", 8, exact=32), "lstm.l0.input": Recipe()})
    result = optimize(model, sequences(), plan=plan, max_error=0.2)
    (x,) = sequences(1)
    with torch.no_grad():
        found, expected = result.model(x), model(x)
    torch.testing.assert_close(found.topk(3), expected.topk(3))
    assert (found - expected).norm() > 0.01 * expected.norm()
    assert torch.equal(leanlstm.restore(result.model).head.weight, model.head.weight)
