"""docs/events.md as plain loops over events and points, to hold the batched code against.

It shares no code with trainvet.events. The losses use torch scalars, so they have gradients too.
"""

import math

import torch


def distance(a, b):
    return math.hypot(a[0] - b[0], math.remainder(a[1] - b[1], math.tau))


def closest(position, candidates, radius):
    distances = [distance(position, candidate) for candidate in candidates]
    return distances.index(min(distances)) if distances and min(distances) <= radius else -1


def renumber(labels):
    used = sorted({label for label in labels if label >= 0})
    return [used.index(label) if label >= 0 else -1 for label in labels]


def assign_labels(points_by_event, centers_by_event, radius):
    found = {"labels": [], "nearest": [], "center": []}
    before = 0
    for points, centers in zip(points_by_event, centers_by_event, strict=True):
        nearest = [closest(point, centers, radius) for point in points]
        found["labels"] += renumber(nearest)
        found["nearest"] += nearest
        found["center"] += [before + index if index >= 0 else -1 for index in nearest]
        before += len(centers)
    return found


def objectness(clusters, centers, radius, mode):
    if mode == "all_in_radius":
        return [float(closest(cluster, centers, radius) >= 0) for cluster in clusters]
    marked = {closest(center, clusters, radius) for center in centers}
    return [float(index in marked) for index in range(len(clusters))]


def mean(terms):
    return sum(terms) / len(terms) if terms else torch.zeros((), dtype=torch.float64)


def unit(vector):
    return vector / vector.norm() if vector.any() else vector


def noise_classification(p, is_signal):
    def term(value):
        return -value.log() if value > math.exp(-100) else 0 * value + 100

    signal = [term(p[j]) for j in range(len(p)) if is_signal[j]]
    noise = [term(1 - p[j]) for j in range(len(p)) if not is_signal[j]]
    return mean(signal) + mean(noise)


def condensation_loss(
    output,
    labels,
    event,
    *,
    pt=None,
    inputs=None,
    beta_type="default",
    attr_weight=1,
    repul_weight=1,
    coord_weight=0,
    noise_weight=1,
    lorentz_norm=False,
    spatial_part_only=False,
    scalars_oc=False,
):
    labels, event = labels.tolist(), event.tolist()
    x = output if beta_type == "pt" else output[:, :-1]
    beta = output[:, -1].sigmoid()
    q = (beta.clamp(max=1 - 1e-4).atanh() / 1.01) ** 2 + 3 if beta_type == "default" else pt

    def d(j, anchor):
        squares = (x[j] - x[anchor]) ** 2
        if lorentz_norm:
            return (squares[0] - squares[1:].sum()).abs()
        return squares[1:4].sum() if spatial_part_only else squares.sum()

    attractive, repulsive, beta_signal, beta_noise = [], [], [], []
    for this in set(event):
        rows = [j for j in range(len(event)) if event[j] == this]
        beta_noise.append(mean([beta[j] for j in rows if labels[j] == -1]))
        for label in {labels[j] for j in rows} - {-1}:
            members = [j for j in rows if labels[j] == label]
            others = [j for j in rows if labels[j] != label]
            a = max(members, key=lambda j: q[j].item())
            pull = sum(q[j] * torch.log(1 + math.e * d(j, a) / 2) for j in members)
            attractive.append(q[a] * pull / (len(members) + 0.001))
            repulsive.append(q[a] * mean([q[j] * torch.exp(-d(j, a) / 2) for j in others]))
            beta_signal.append(1 - beta[a] + 1 - sum(beta[j] for j in members).clamp(max=1))

    parts = {"attractive": mean(attractive), "repulsive": mean(repulsive)}
    total = attr_weight * parts["attractive"] + repul_weight * parts["repulsive"]
    if beta_type == "default":
        parts |= {"beta_signal": mean(beta_signal), "beta_noise": mean(beta_noise)}
        total = total + parts["beta_signal"] + noise_weight * parts["beta_noise"]
    if beta_type == "pt+bc":
        is_signal = [label >= 0 for label in labels]
        parts["noise_classification"] = noise_classification(output[:, -1], is_signal)
        total = total + parts["noise_classification"]
    if coord_weight > 0:
        vectors = inputs[:, 1:] if scalars_oc else inputs
        parts["coord"] = mean([(unit(v) - unit(x[j])).norm() for j, v in enumerate(vectors)])
        total = total + coord_weight * parts["coord"]
    return total, parts


def direction_loss(output, center, four_momenta, beta_type):
    x = output if beta_type == "pt" else output[:, :-1]
    pairs = [(x[j, -3:], four_momenta[k, 1:]) for j, k in enumerate(center.tolist()) if k >= 0]
    total = mean([1 - unit(a) @ unit(b) for a, b in pairs])
    if beta_type == "pt+bc":
        total = total + noise_classification(output[:, -1], center >= 0)
    return total
