import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics

from foveal.tasks.classify.metrics import Predictions, predictions_of, score, wilson_interval, worst_mistakes


def test_scores_agree_with_scikit_learn():
    targets, predicted = torch.randint(4, (200,)), torch.randint(4, (200,))
    scores = score(
        Predictions(targets, predicted, torch.rand(200), torch.ones(200), torch.zeros(200, 0)), list("abcde")
    )
    assert scores["accuracy"] == metrics.accuracy_score(targets, predicted)
    assert scores["mean_recall"] == pytest.approx(metrics.balanced_accuracy_score(targets, predicted))
    expected = metrics.precision_recall_fscore_support(targets, predicted)
    for key, values in zip(("precision", "recall", "f1", "count"), expected, strict=True):
        assert [row[key] for row in scores["classes"][:4]] == pytest.approx(values)
    assert scores["classes"][4] == {"label": "e", "count": 0} | dict.fromkeys(
        ("precision", "recall", "f1", "auc", "ap")
    )
    matrix = metrics.confusion_matrix(targets, predicted)
    cells = {("abcd"[i], "abcd"[j]): matrix[i, j] for i in range(4) for j in range(4) if i != j}
    assert {(cell["label"], cell["predicted"]): cell["count"] for cell in scores["confusions"]} == cells


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (8, 10), (510, 510), (9000, 10_000)])
def test_the_interval_is_wilsons(right, count):
    assert wilson_interval(right, count) == pytest.approx(binomtest(right, count).proportion_ci(method="wilson"))


def test_a_class_that_the_model_lacks_is_a_mistake_with_no_loss():
    logits = torch.tensor([[1.0, 0], [3, 0], [0, 2]])
    outcome = predictions_of(logits.log_softmax(1), torch.tensor([0, 1, 2]))
    assert worst_mistakes(outcome, 5) == [1, 2]
    expected = torch.nn.functional.cross_entropy(logits[:2], torch.tensor([0, 1]))
    assert score(outcome, list("abc"))["loss"] == pytest.approx(expected.item())


def test_a_model_that_answers_nan_does_not_get_the_best_loss():
    logs, targets = torch.tensor([[torch.nan, torch.nan], [-0.5, -1]]), torch.tensor([0, 2])
    assert score(predictions_of(logs, targets), "abc")["loss"] == torch.inf
    assert score(predictions_of(logs[1:], targets[1:]), "abc")["loss"] == 0  # It has no such class.
