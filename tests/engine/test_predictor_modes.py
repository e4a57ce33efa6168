"""A predictor answers as in evaluation mode, from its model's present weights, whatever was done to that model."""

import copy
import threading

import pytest
import torch
from conftest import randomised
from saved_folders import CASES, DATA, ROOT, TEXTS, answers

import foveal


def loaded(name):
    return foveal.load(ROOT / "models" / name, **CASES[name].options)


# Nearest neighbours have no layers, and so no modes.
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.data and "neighbours" not in name])
def test_a_model_in_training_mode_is_used_in_evaluation_mode_and_left_as_it_was(name):
    predictor, source, calls = loaded(name), CASES[name].sources[0], set()
    model, wanted = predictor.model, answers(name, predictor)
    model.train()
    list(model.children())[-1].eval()
    modes, weights = [part.training for part in model.modules()], copy.deepcopy(model.state_dict())
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda part, _: calls.add((part, part.training))):
        answers(name, predictor)
        predictor.evaluate(DATA / CASES[name].data, quiet=True)
        if predictor.task not in ("detect", "complete"):
            predictor.explain(source, **{} if predictor.task == "regress" else {"layer": -1})
        if predictor.task == "match":
            predictor.search(TEXTS, source)
    own = set(model.modules())
    assert {training for part, training in calls if part in own} == {False}
    assert answers(name, predictor) == wanted
    assert [part.training for part in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_mode_returns_only_when_the_last_thread_is_done():
    predictor, source = loaded("bixt"), CASES["bixt"].sources[0]
    wanted, second_in, first_out, found = predictor.predict(source), threading.Event(), threading.Event(), []

    def second_inputs():
        second_in.set()
        assert first_out.wait(30)
        yield source

    def first_inputs():
        second.start()
        assert second_in.wait(30)
        yield source

    second = threading.Thread(target=lambda: found.append(predictor.predict(second_inputs())))
    predictor.model.train()
    found.append(predictor.predict(first_inputs()))
    first_out.set()
    second.join()
    assert found == [wanted, wanted]
    assert predictor.model.training


def test_a_tables_predictor_builds_its_context_again_after_the_weights_change():
    used, fresh = loaded("regress"), loaded("regress")
    before = answers("regress", used)
    used.model.load_state_dict(randomised(fresh.model).state_dict())
    assert answers("regress", used) == answers("regress", fresh) != before
