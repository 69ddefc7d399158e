"""Gaussian beliefs about unknown effects, and what one more noisy measurement would be worth."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.typing import NDArray

Array = NDArray[np.float64]

_POINTS, _WEIGHTS = hermegauss(15)


@dataclass(frozen=True)
class Belief:
    mean: Array  # one row for each effect
    covariance: Array

    def after(self, rows: Array, seen: Array, noise: float) -> "Belief":
        """Each of `rows` says which effects add up to one of `seen`."""
        if not len(rows):
            return self
        spread = rows @ self.covariance
        gain = np.linalg.solve(spread @ rows.T + noise**2 * np.eye(len(rows)), spread).T
        return Belief(self.mean + gain @ (seen - rows @ self.mean), self.covariance - gain @ spread)

    def less(self, deviations: float) -> Array:
        lowered: Array = self.mean - deviations * np.sqrt(np.diag(self.covariance).clip(0))
        return lowered

    def shifts(self, rows: Array, noise: float) -> Array:
        """For each of `rows`: how far each mean would move, were it measured one deviation above its mean."""
        spread = rows @ self.covariance
        shifts: Array = spread / np.sqrt((spread * rows).sum(axis=1) + noise**2)[:, None]
        return shifts


def worth(means: Array, shifts: Array) -> Array:
    """For each row of `shifts`: the expected rise of the best of `means`, or knowledge gradient."""
    best = (means + shifts[:, None, :] * _POINTS[:, None]).max(axis=2)
    rise: Array = best @ _WEIGHTS / _WEIGHTS.sum() - means.max()
    return rise
