import warnings

import numpy as np
import pytest
from host_outputs import outputs
from onnx_cases import INPUTS, assert_same, noise, one_node, saved, stock

import leanlstm
from leanlstm import Plan, Recipe
from leanlstm.compress import rewrite_part
from leanlstm.search.hosts.onnx import OnnxHost

STATE = {"hn": "h", "cn": "c"}


def carried(session, clip, hidden):
    h = c = np.zeros((1, 1, hidden), np.float32)
    pieces = []
    for x in clip:
        y, h, c = session.run(None, {"x": x, "h": h, "c": c})
        pieces.append(y)
    return np.concatenate(pieces).ravel()


def test_a_search_gives_a_session_within_budget(tmp_path):
    path = saved(one_node(given=(), hidden=192), tmp_path)
    samples = [{"x": noise(24, 1, INPUTS, seed=seed)} for seed in range(12)]
    result = leanlstm.optimize(path, samples, max_error=0.05, minutes=0.1)
    fresh = {"x": noise(40, 3, INPUTS, seed=99)}
    for ours, theirs in zip(result.model.run(None, fresh), stock(path).run(None, fresh), strict=True):
        assert np.linalg.norm(ours - theirs) <= 0.05 * np.linalg.norm(theirs)
    assert len(result.plan.measured["trials"]) > 1


def test_each_candidate_carries_its_own_state_through_whole_clips(tmp_path):
    path, clip = saved(one_node(given=("h", "c")), tmp_path), noise(30, 1, 1, INPUTS)
    host = OnnxHost(path, state=STATE)
    assert_same(outputs(host, {"x": clip}), [carried(stock(path), clip, 19)], 0)
    rough = {"lstm": rewrite_part(host.parts["lstm"], Recipe(rank=2))}
    host.use(rough)
    assert_same(outputs(host, [{"x": x} for x in clip]), [carried(host.finish(rough), clip, 19)], 0)
    calls = host.capture(clip)["lstm"]
    assert [call.state is None for call in calls] == [True] + [False] * 29
    assert np.array_equal(calls[7].x, clip[7])


def test_the_steps_of_a_call_are_not_taken_for_the_batch(tmp_path):
    model, clip = one_node(given=("h", "c")), noise(3, 5, 2, INPUTS)
    with pytest.raises(ValueError, match="give it in the first call"):
        outputs(OnnxHost(saved(model, tmp_path), state=STATE), clip)
    for state in model.graph.input[1:]:
        state.type.tensor_type.shape.dim[0].dim_value, state.type.tensor_type.shape.dim[1].dim_param = 1, "b"
    assert outputs(OnnxHost(saved(model, tmp_path), state=STATE), clip)[0].size == 3 * 5 * 2 * 19


def test_a_plan_is_checked_on_clips_that_are_held_back(tmp_path):
    path, clips = saved(one_node(given=("h", "c"), hidden=256), tmp_path), list(noise(6, 20, 1, 1, INPUTS))
    plan = Plan.from_json(
        Plan({}).to_json().replace('"maps": {}', '"maps": {"lstm.l0.recurrent": {"precision": "int8"}}')
    )
    warnings.filterwarnings("ignore", "leanlstm: The check had too few")  # only if the plan wins the race
    result = leanlstm.optimize(path, clips, state=STATE, plan=plan, max_error=0.05, minutes=0.1)
    assert leanlstm.Model(result).state == STATE
    assert result.plan.measured["held_back"]["samples"] == 2
    assert 0 < result.plan.measured["trials"][-1]["error"] < 0.05


def test_a_call_of_the_users_gets_the_session(tmp_path):
    path = saved(one_node(given=("h", "c")), tmp_path)
    host = OnnxHost(path, call=lambda session, clip: {"y": carried(session, clip, 19)})
    expected = outputs(host, noise(5, 1, 1, INPUTS))
    host.use(host.parts)
    assert_same(outputs(host, noise(5, 1, 1, INPUTS)), expected)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([{"x": noise(3, 1, INPUTS)}], {}, "sample 0 .* lacks the input h; if that is a state"),
        ([[{"z": noise(3, 1, INPUTS)}]], {"state": STATE}, "no input 'z'; its inputs are x, h, c"),
        ([[noise(3, 1, 2)]], {"state": STATE}, r"shape \(any, any, 5\), not \(3, 1, 2\)"),
        ([[noise(3, 1, INPUTS) * np.nan]], {"state": STATE}, "NaN"),
        ([noise(3, 1, INPUTS)], {"state": STATE}, "a sample is a whole clip"),
        ([[]], {"state": STATE}, "no calls"),
        ([], {"state": {"h": "hn"}}, "the outputs are y, hn, cn"),
        ([], {"train": [], "include": "*"}, "fine-tuning takes the whole graph"),
        ([], {"device": "cpu"}, "needs train="),
        ([], {"inplace": True}, "never changed"),
    ],
)
def test_bad_samples_and_options(samples, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        leanlstm.optimize(saved(one_node(given=("h", "c")), tmp_path), samples, **options)
