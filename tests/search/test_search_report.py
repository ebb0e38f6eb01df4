import base64
import hashlib
import math
import re
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from search_cases import Tagger, optimize, sequences

from leanlstm.core import Plan, Recipe
from leanlstm.search import Result, clock
from leanlstm.search.stages import conclusion, recurrent_share

SCORE = {"before": 0.9, "after": 0.895, "max_drop": 0.01}


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.text = tag, dict(attributes), ""

    def share(self, key):
        return float(self.attributes[key].removesuffix("%")) / 100


class Page(HTMLParser):
    """Fails on a tag that is left open, and on a drawing with a coordinate outside its frame."""

    def __init__(self, path):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(path.read_text("utf-8"))
        assert not self._open
        self.text = self.find("main")[0].text.replace("\xa0", " ")

    def handle_starttag(self, tag, attributes):
        self.elements.append(element := Element(tag, attributes))
        for key in {"x", "y", "x1", "x2", "y1", "y2", "width", "height"} & element.attributes.keys():
            assert not element.attributes[key].endswith("%") or 0 <= element.share(key) <= 1
        if tag not in ("meta", "wbr"):
            self._open.append(element)

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def find(self, tag, kind=None):
        return [each for each in self.elements if each.tag == tag and kind in (None, each.attributes.get("class"))]

    def point(self, words):
        (found,) = (each for each in self.find("svg", "point") if words in each.text)
        return found.share("x"), found.share("y")


def cell(before, after, error=0.01):
    return {"seconds_before": before, "seconds_after": after, "error": error}


def trial(seconds, error, score=None, *, passed=False, won=False):
    found = {"expected_seconds": seconds, "error": error, "score": score, "passed": passed, "won": won}
    return found | {"widths": {}, "forms": ["int8"], "recovered": False}


def plan_of(names=("lstm.l0.input", "lstm.l0.recurrent"), **changes):
    entry = {"shape": [256, 64], "regime": "bytes (L2)", "reason": "the fastest form that was tried"}
    entry |= {"bytes": {"before": 64000, "after": 16000}, "request": cell(3e-4, 1e-4) | {"timed": False}}
    measured = {
        "machine": {"cpu": "a made-up CPU", "instruction_set": "portable", "threads": 1},
        "request": cell(1e-3, 2.5e-4),
        "largest": cell(4e-3, 2e-3),
        "lstm_share": {"of_request": 0.9, "timed": True},
        "held_back": {"samples": 4, "error": 0.01, "max_error": 0.02},
        "score": None,
        "calibration_samples": 8,
        "recovered": False,
        "seconds": 3.0,
        "notes": [],
        "skipped": {},
        "layers": {"lstm.l0": {"before": 128, "after": 64, "reason": "no narrower one passed"}},
        "maps": dict.fromkeys(names, entry),
        "trials": [
            trial(7e-4, 1e-7, 0.9, passed=True),
            trial(2e-4, 0.05, 0.87),
            trial(3e-4, 0.01, 0.895, passed=True, won=True),
        ],
    }
    return Plan(dict.fromkeys(names, Recipe(precision="int8")), measured | changes)


@pytest.fixture
def report(tmp_path):
    def written(plan):
        Result(None, plan).report(tmp_path / "report.html")
        return Page(tmp_path / "report.html")

    return written


def test_the_page_states_the_result(report):
    page = report(plan_of(notes=["A note."], skipped={"": "is odd"}))
    assert page.find("h1")[0].text == "4.0x as fast"
    for words in ("1 ms → 250 µs", "4 ms → 2 ms", "0 → 0.0100", "a made-up CPU", "A note.", "the model, which is odd"):
        assert words in page.text
    for words in ("128 → 64", "64 → 16", "~300 µs → 100 µs", "Everything else: 50 µs, 20%", "LSTM layers: 900 µs, 90%"):
        assert words in page.text
    assert "The finalists' times are measured, and the others are estimated" in page.text
    assert not page.find("p", "callout")


def test_the_page_can_fetch_and_run_nothing(report):
    page = report(plan_of())
    (style,) = page.find("style")
    (policy,) = (each.attributes["content"] for each in page.find("meta") if "http-equiv" in each.attributes)
    digest = base64.b64encode(hashlib.sha256(style.text.encode()).digest()).decode()
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not re.search(r"url\(|@import", style.text)
    assert not {"src", "href", "style"} & {key for each in page.elements for key in each.attributes}
    assert not page.find("script")


@pytest.mark.parametrize("score", [None, SCORE])
def test_candidates_lie_on_their_side_of_the_budget(report, score):
    page = report(plan_of(score=score))
    budget, worse = page.find("line", "budget")[0].share("y1"), 1 if score else -1
    failed, chosen, original = map(page.point, ("turned down", "chosen", "The original"))
    assert failed[0] < chosen[0] < original[0]
    assert worse * original[1] < worse * chosen[1] < worse * budget < worse * failed[1]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("</style><script>alert(1)</script><!--", None),
        ('" onload="x\' &amp; {0}', None),
        ("/model/decoder" * 300, None),
        ("编码器.שכבה", None),
        ("a\ud800b\x00c\u202e", r"a\ud800b\x00c\u202e"),
    ],
    ids=["tags", "quotes", "long", "non-latin", "unprintable"],
)
def test_names_stay_text(report, name, shown):
    def plan_with(text):
        plan = plan_of([text], notes=[text], skipped={text: text})
        plan.measured["machine"]["cpu"] = plan.measured["maps"][text]["reason"] = text
        plan.measured["layers"] = {text: {"before": 2, "after": 1, "reason": text}}
        plan.measured["trials"][0]["widths"] = {text: 1}
        return plan

    def structure(page):
        return [(each.tag, each.attributes) for each in page.elements if each.tag != "wbr"]

    page, harmless = report(plan_with(name)), report(plan_with("NAME"))
    assert structure(page) == structure(harmless)
    assert page.text == harmless.text.replace("NAME", shown or name)


@pytest.mark.parametrize("score", [None, SCORE, SCORE | {"max_drop": 0.0}])
@pytest.mark.parametrize("value", [None, math.nan, math.inf, 1e308])
def test_a_wild_candidate_is_kept_at_the_edge(report, score, value):
    page = report(plan_of(score=score, trials=[trial(0.0, value, value and -value)]))
    assert page.point("turned down")[1] == (1 if score else 0)
    assert "Off the scale" in page.text


@pytest.mark.parametrize("max_error", [0, math.inf])
def test_an_axis_needs_no_spread_and_no_finite_budget(report, max_error):
    held_back = {"samples": 1, "error": 0.0, "max_error": max_error}
    page = report(plan_of(held_back=held_back, trials=[trial(1e-3, 0.0, passed=True, won=True)]))
    assert page.point("chosen") == page.point("The original") == (0.5, 0.5)


def test_the_original_with_no_trials_and_a_small_share(report):
    page = report(plan_of([], trials=[], lstm_share={"of_request": 0.2, "timed": False}))
    for words in ("The original model was kept", "No matrix was changed", "No candidate was checked"):
        assert words in page.text
    assert re.search("small share.*about 20%.*an estimate.*under half", page.find("p", "callout")[0].text)


def test_dozens_of_maps_that_add_up_to_more_than_the_request(report):
    names = [f"lstm.l{index}.input" for index in range(60)]
    page = report(plan_of(names))
    assert all(page.text.count(name) >= 2 for name in names)
    assert "more than the whole request" in page.text


def test_older_plans(report):
    page = report(Plan.load(Path(__file__).parents[1] / "data" / "plan-version-1.json"))
    assert "kept as it is" in page.text
    assert "float16 cp 24" in page.text
    plan = plan_of()
    del plan.measured["lstm_share"]
    for each in plan.measured["trials"]:
        del each["won"], each["forms"]
    page = report(plan)
    assert page.point("Candidate 3") == page.point("chosen")


def test_a_failed_report_leaves_the_old_one(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(TypeError):
        Result(None, plan_of(trials=1)).report(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_report_needs_no_torch(tmp_path):
    plan_of().save(tmp_path / "plan.json")
    code = "import sys; sys.modules['torch'] = None; from leanlstm.core import Plan; from leanlstm.search import Result"
    code += "; Result(None, Plan.load('plan.json')).report('report.html')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert "4.0x" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(("pause", "timed"), [(0, True), (0.004, True), (0.004, False)])
def test_a_search_states_the_share_of_the_lstm(report, monkeypatch, pause, timed):
    def call(model, x):
        if pause:
            time.sleep(pause)
        return model(x)

    monkeypatch.setitem(clock.LONGEST, "race", 0.08)
    monkeypatch.setattr(conclusion, "is_a_gain", lambda _: True)  # beside the pause, the noise would decide
    if not timed:
        monkeypatch.setattr(recurrent_share, "FEWEST_CALLS", math.inf)
    samples = sequences(3, steps=2 if pause else 200, batch=1)
    result = optimize(Tagger(), samples, call=call, plan=Plan({"lstm.l0.input": Recipe()}), machine=None)
    found = result.plan.measured["lstm_share"]
    assert (found["of_request"] < 0.5, found["timed"]) == (bool(pause), timed)
    assert any("under half" in note for note in result.notes) == bool(pause)
    assert str(result).count("The LSTM layers take") == 1
    assert sum(each["won"] for each in result.plan.measured["trials"]) == 1
    assert bool(report(Plan.from_json(result.plan.to_json())).find("p", "callout")) == bool(pause)
