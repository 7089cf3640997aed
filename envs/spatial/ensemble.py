"""The outcome model f(X, A): boosted trees, an MLP and ridge regression, weighted on a spatial split."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import nnls

from rollhouse.envs.spatial.graph import Array, Mask
from rollhouse.imports import require

MEMBERS = ("boosting", "mlp", "ridge")


def boosting(seed: int) -> Any:
    """An unfitted gradient-boosted regressor."""
    trees = require("sklearn.ensemble", "spatial").GradientBoostingRegressor
    return trees(learning_rate=0.05, min_samples_leaf=5, subsample=0.8, random_state=seed)


def at_each_dose(model: Any, covariates: Array, doses: Array) -> Array:
    """`[sites, doses]`, from a model whose last input is the dose."""
    inputs = np.column_stack([covariates.repeat(len(doses), 0), np.tile(doses, len(covariates))])
    return model.predict(inputs).reshape(len(covariates), len(doses))


def member_weights(inputs: Array, outcome: Array, training: Mask, validation: Mask, seed: int) -> Array:
    """The mixture that best predicts the validation sites from the training sites."""
    members = _fitted(inputs[training], outcome[training], seed)
    errors = np.column_stack([member.predict(inputs[validation]) - outcome[validation] for member in members])
    # The last row asks for a sum of 1. It changes the weights' scale alone, which the division undoes.
    weights = nnls(np.vstack([errors, np.ones(len(MEMBERS))]), np.append(np.zeros(len(errors)), 1.0))[0]
    return weights / weights.sum()


def expected_outcomes(inputs: Array, outcome: Array, doses: Array, weights: Array, seed: int) -> Array:
    """`[sites, doses]`, by the mixture fitted to every site. The last column of `inputs` is the dose."""
    each = [at_each_dose(member, inputs[:, :-1], doses) for member in _fitted(inputs, outcome, seed)]
    return np.stack(each, -1) @ weights


def _fitted(inputs: Array, outcome: Array, seed: int) -> Iterator[Any]:
    network = require("sklearn.neural_network", "spatial").MLPRegressor
    members = (
        boosting(seed),
        network(hidden_layer_sizes=(16,), activation="tanh", solver="lbfgs", alpha=1.0, random_state=seed),
        require("sklearn.linear_model", "spatial").Ridge(),
    )
    for member in members:
        with warnings.catch_warnings():  # the MLP stops at its limit of iterations, by design
            warnings.simplefilter("ignore", require("sklearn.exceptions", "spatial").ConvergenceWarning)
            member.fit(inputs, outcome)
        yield member
