"""Offers the evaluator where the config convention looks for it: "utils.evaluator:TrajPredictionEvaluator"."""

from evaluation.evaluator import TrajPredictionEvaluator

__all__ = ["TrajPredictionEvaluator"]
