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


def adamw(weight, grads, lr, weight_decay, betas, eps=1e-8):
    weight, mean, square = np.asarray(weight, np.float64), 0, 0
    for count, grad in enumerate(grads, 1):
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square = betas[1] * square + (1 - betas[1]) * grad**2
        size = np.sqrt(square / (1 - betas[1] ** count)) + eps
        weight = (1 - lr * weight_decay) * weight - lr * mean / (1 - betas[0] ** count) / size
    return weight


def lion(weight, grads, lr, weight_decay, betas):
    weight, mean = np.asarray(weight, np.float64), 0
    for grad in grads:
        direction = np.sign(betas[0] * mean + (1 - betas[0]) * grad)
        weight = (1 - lr * weight_decay) * weight - lr * direction
        mean = betas[1] * mean + (1 - betas[1]) * grad
    return weight


def by_neuron(result, variance, beta2, eps=1e-8):
    """NorMuon's direction for a matrix `[neurons, inputs]`, and its new variance."""
    variance = beta2 * variance + (1 - beta2) * np.mean(result**2, axis=1, keepdims=True)
    direction = result / (np.sqrt(variance) + eps)
    return direction * np.linalg.norm(result) / np.linalg.norm(direction), variance


def variant(algorithm, weight, grads, lr, weight_decay, beta2=0.9, fraction=0.5, cautious=False):
    """As `muon` for its variants, with a summed momentum of 0.95 and no Nesterov."""
    weight = np.asarray(weight, np.float64)
    flip = algorithm == "dion2" and weight.shape[0] > weight.shape[1]
    scale, weight = shape_scale(*weight.shape), weight.T if flip else weight
    total, squares, neurons = 0 * weight, 0 * weight, 0 * weight[:, :1]
    for grad in grads:
        grad, chosen = grad.T if flip else grad, slice(None)
        if algorithm in ("dion2", "dion3"):
            total += grad
            chosen = np.argsort(-abs(total).sum(axis=1))[: int(np.ceil(fraction * len(total)))]
            result = newton_schulz(total[chosen])
            total[chosen] *= 0.95
        else:
            total = 0.95 * total + grad
            result = newton_schulz(total)
        if algorithm in ("normuon", "dion3"):
            result, neurons[chosen] = by_neuron(result, neurons[chosen], beta2)
        elif algorithm == "adamuon":
            squares = beta2 * squares + (1 - beta2) * result**2
            result = result / (np.sqrt(squares) + 1e-8)
        direction = 0 * weight
        direction[chosen] = result
        decays = direction * weight >= 0 if cautious else 1
        weight = weight - lr * (scale * direction + weight_decay * weight * decays)
    return weight.T if flip else weight
