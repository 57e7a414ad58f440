"""The figures for `trainvet.events` in docs/benchmarks.md: batched code against per-event loops.

Both sides run in this process, in turns, and must agree before they are timed.
"""

import argparse
import math
import os
import statistics
import time
from types import SimpleNamespace

import torch
from harness import header, row

from trainvet import events


def simulate(n_events: int, n_points: int) -> SimpleNamespace:
    """2 to 4 centers per event. Half of the points lie around them, and half anywhere."""
    torch.manual_seed(0)
    reach = torch.tensor([2.4, math.pi])
    counts = torch.randint(2, 5, (n_events,))
    centers = [(2 * torch.rand(count, 2) - 1) * reach for count in counts.tolist()]
    points = (2 * torch.rand(n_events, n_points, 2) - 1) * reach
    for rows, true in zip(points[:, ::2], centers, strict=True):
        rows.copy_(true[torch.randint(len(true), (len(rows),))] + 0.3 * torch.randn_like(rows))
    return SimpleNamespace(
        points=points.flatten(0, 1),
        point_offsets=torch.arange(n_events + 1) * n_points,
        event=torch.arange(n_events).repeat_interleave(n_points),
        centers=torch.cat(centers),
        center_offsets=torch.cat([counts.new_zeros(1), counts.cumsum(0)]),
        output=torch.randn(n_events * n_points, 4, requires_grad=True),
    )


def batched_labels(data: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    found = events.assign_labels(data.points, data.point_offsets, data.centers, data.center_offsets)
    return found.labels, found.nearest, found.center


def looped_labels(data: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    results, before = [], 0
    for points, centers in zip(
        data.points.split(data.point_offsets.diff().tolist()),
        data.centers.split(data.center_offsets.diff().tolist()),
        strict=True,
    ):
        d_eta = points[:, None, 0] - centers[:, 0]
        d_phi = points[:, None, 1] - centers[:, 1]
        d_phi = d_phi - math.tau * (d_phi / math.tau).round()
        distance, nearest = (d_eta**2 + d_phi**2).sqrt().min(dim=1)
        is_noise = distance > 0.8
        nearest = nearest.masked_fill(is_noise, -1)
        used, labels = nearest.unique(return_inverse=True)
        labels = labels - (used[0] < 0).long()
        results.append((labels, nearest, (nearest + before).masked_fill(is_noise, -1)))
        before += len(centers)
    return tuple(torch.cat(column) for column in zip(*results, strict=True))


def batched_loss(data: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    total = events.condensation_loss(data.output, data.labels, data.event).total
    return total, *torch.autograd.grad(total, data.output)


def looped_loss(data: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """Each event's objects are handled together, and `split` keeps the backward pass linear."""
    sizes = data.point_offsets.diff().tolist()
    per_object, noise = [], []
    for output, labels in zip(data.output.split(sizes), data.labels.split(sizes), strict=True):
        x, beta = output[:, :-1], output[:, -1].sigmoid()
        q = (beta.clamp(max=1 - 1e-4).atanh() / 1.01) ** 2 + 3
        member = labels == torch.arange(int(labels.max()) + 1)[:, None]
        size = member.sum(dim=1)
        anchor = (q.detach() * member).argmax(dim=1)
        d = (x - x[anchor, None]).square().sum(dim=2)
        pull = (q * member * (math.e / 2 * d).log1p()).sum(dim=1) / (size + 0.001)
        push = (q * ~member * (-d / 2).exp()).sum(dim=1) / (len(x) - size).clamp(min=1)
        signal = 2 - beta[anchor] - (beta * member).sum(dim=1).clamp(max=1)
        per_object.append(q[anchor] * (pull + push) + signal)
        is_noise = labels < 0
        noise.append((beta * is_noise).sum() / is_noise.sum().clamp(min=1))
    total = torch.cat(per_object).mean() + torch.stack(noise).mean()
    return total, *torch.autograd.grad(total, data.output)


def milliseconds(functions, data: SimpleNamespace, runs: int, clock) -> list[float]:
    ours, theirs = (function(data) for function in functions)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)
    times = [[] for _ in functions]
    for _ in range(runs):
        for function, taken in zip(functions, times, strict=True):
            start = clock()
            function(data)
            taken.append(clock() - start)
    return [1000 * statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=128, help="and ten times as many")
    parser.add_argument("--points", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="one thread, for a busy machine")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    threads = f"{torch.get_num_threads()} threads on {os.cpu_count()} cores"
    print(f"torch {torch.__version__}, {threads}, {options.runs} runs")

    header("job", "events", "batched", "per-event loop", "batched, against the fewer events")
    for job, functions in {
        "labels": (batched_labels, looped_labels),
        "loss, forward and backward": (batched_loss, looped_loss),
    }.items():
        first = None
        for n_events in (options.events, 10 * options.events):
            data = simulate(n_events, options.points)
            data.labels = batched_labels(data)[0]
            ours, theirs = milliseconds(functions, data, options.runs, clock)
            growth = f"{ours / first:.1f}×" if first else ""
            loop = f"{theirs:.1f} ms ({theirs / ours:.1f}×)"
            row(job, f"{n_events:,}", f"{ours:.1f} ms", loop, growth)
            first = ours


if __name__ == "__main__":
    main()
