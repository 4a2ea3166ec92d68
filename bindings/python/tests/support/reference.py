"""The update rules in plain fp64 NumPy, on whole matrices."""

import numpy as np

JORDAN = (3.4445, -4.7750, 2.0315)


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def error(actual, expected):
    """The relative Frobenius error."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def newton_schulz(matrix, rows=(JORDAN,) * 5, eps=0.0):
    x = np.asarray(matrix, np.float64)
    x = x / max(np.linalg.norm(x), eps)
    for a, b, c in rows:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def shape_scale(rows, columns):
    return max(1, rows / columns) ** 0.5


def adamw_scale(rows, columns):
    return 0.2 * max(rows, columns) ** 0.5


def muon(weight, grads, lr=0.02, weight_decay=0.0, momentum=0.95, nesterov=True, scale=shape_scale):
    """The matrix after one step for each gradient."""
    weight = np.asarray(weight, np.float64)
    average = np.zeros_like(weight)
    for grad in grads:
        grad = np.asarray(grad, np.float64)
        average = momentum * average + (1 - momentum) * grad
        direction = (1 - momentum) * grad + momentum * average if nesterov else average
        update = scale(*weight.shape) * newton_schulz(direction)
        weight = (1 - lr * weight_decay) * weight - lr * update
    return weight
