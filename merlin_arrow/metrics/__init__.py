"""One evaluation for the scores of every framework."""

from merlin_arrow.metrics.bootstrap import compare, compare_topk
from merlin_arrow.metrics.comparison import Comparison, Difference
from merlin_arrow.metrics.evaluator import Evaluator, evaluate, evaluate_topk
from merlin_arrow.metrics.handover import Inputs, inputs

__all__ = [
    "Comparison",
    "Difference",
    "Evaluator",
    "Inputs",
    "compare",
    "compare_topk",
    "evaluate",
    "evaluate_topk",
    "inputs",
]
