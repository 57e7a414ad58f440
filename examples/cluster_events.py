"""Trains a model to cluster simulated jets, and a head that tells real clusters from fake ones.

    python examples/cluster_events.py [--out FOLDER]

Needs torch and scikit-learn. It leaves event folders, two checkpoints and objectness.png.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score
from torch import nn

from trainvet import TrainvetError, events, training


def simulate(n_events: int, seed: int):
    """Two to four jets, one or two softer sprays that are no jets, and particles all over."""
    random = np.random.default_rng(seed)

    def particles(n, pt, eta, phi):
        phi = (phi + math.pi) % math.tau - math.pi
        charge = random.integers(-1, 2, n)
        pid = np.where(charge == 0, 130, 211 * charge)
        columns = np.broadcast_arrays(pt, eta, phi, 0.14, charge, pid, -1)
        return np.stack(columns, axis=1).astype(np.float32)

    def spray(eta, phi, mean_pt):
        n = random.integers(12, 25)
        pt = 0.5 + random.exponential(mean_pt, n)
        return particles(n, pt, random.normal(eta, 0.22, n), random.normal(phi, 0.22, n))

    def anywhere(n, reach):
        return random.uniform(-reach, reach, n), random.uniform(-math.pi, math.pi, n)

    for _ in range(n_events):
        n_jets = random.integers(2, 5)
        eta, phi = anywhere(n_jets, 1.9)
        jets = [spray(*axis, mean_pt=7) for axis in zip(eta, phi, strict=True)]
        fakes = zip(*anywhere(random.integers(1, 3), 1.9), strict=True)
        rest = [spray(*axis, mean_pt=1.5) for axis in fakes]
        rest.append(particles(25, random.exponential(1.2, 25), *anywhere(25, 2.6)))
        pt = [jet[:, 0].sum() for jet in jets]
        yield {
            "pfcands": np.concatenate(jets + rest),
            "matrix_element_gen_particles": particles(n_jets, pt, eta, phi),
        }


def mlp(inputs: int, outputs: int, width: int = 64) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Clusterer(nn.Module):
    """Gives each point three coordinates and the logit of beta, from the pt that lies around it."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.tensor([0.0, 1.5]))
        self.layers = mlp(5 + 4 * len(self.log_sharpness), 4)

    def forward(self, points: events.Collection) -> torch.Tensor:
        place = torch.stack([points.eta, points.phi.cos(), points.phi.sin()], dim=1)
        sizes = points.offsets.diff()
        padded = nn.utils.rnn.pad_sequence(
            torch.cat([place, points.pt[:, None]], dim=1).split(sizes.tolist()), batch_first=True
        )
        places, pt = padded[..., :3], padded[..., 3:]
        distance = torch.cdist(places, places).square()
        is_real = torch.arange(padded.shape[1]) < sizes[:, None]
        features = [place, points.pt.log()[:, None], points.charge[:, None]]
        for sharpness in self.log_sharpness.exp():
            near = (-sharpness * distance).exp() @ torch.cat([places * pt, pt], dim=2)
            near = near[is_real]
            features += [near[:, :3] / near[:, 3:], near[:, 3:].log() - 3]
        return self.layers(torch.cat(features, dim=1))


def objectness_head() -> nn.Module:
    return mlp(3, 1, width=16)


@torch.no_grad()
def find_clusters(model: Clusterer, batch: events.EventBatch) -> torch.Tensor:
    """Each point's cluster within its event, or -1."""
    points = batch["pfcands"]
    positions = model(points)[:, :-1].split(points.offsets.diff().tolist())
    finder = HDBSCAN(min_cluster_size=8, copy=True)
    return torch.cat([torch.from_numpy(finder.fit_predict(x.numpy())) for x in positions])


def rand_index(batch: events.EventBatch, assignment: torch.Tensor) -> float:
    sizes = batch["pfcands"].offsets.diff().tolist()
    pairs = zip(batch.labels().labels.split(sizes), assignment.split(sizes), strict=True)
    return float(np.mean([adjusted_rand_score(true, found) for true, found in pairs]))


def describe_clusters(batch: events.EventBatch, assignment: torch.Tensor):
    """The clusters as a Collection, the head's inputs, and its targets."""
    points, is_in = batch["pfcands"], assignment >= 0
    pairs = torch.stack([points.event, assignment])[:, is_in]
    (event, _), cluster, sizes = pairs.unique(dim=1, return_inverse=True, return_counts=True)
    momenta = torch.zeros(len(event), 4).index_add_(0, cluster, points.four_momenta[is_in])
    eta, phi = events.eta_phi(momenta[:, 1:]).T
    clusters = events.Collection(
        pt=momenta[:, 1:3].norm(dim=1),
        eta=eta,
        phi=phi,
        offsets=torch.searchsorted(event.contiguous(), torch.arange(len(batch) + 1)),
    )
    summed_pt = torch.zeros(len(event)).index_add_(0, cluster, points.pt[is_in])
    features = torch.stack([clusters.pt / 50, summed_pt / 50, sizes / 20], dim=1).log()
    truth = batch.labels()
    targets = events.objectness_targets(
        clusters.eta_phi, event, truth.center_eta_phi, truth.center_event, mode="closest_only"
    )
    return clusters, features, targets


def train_clusterer(model: Clusterer, loader, epochs: int) -> None:
    optimizer = training.make_optimizer(model, "adamw", 1e-2)
    schedule = training.make_schedule(
        optimizer, "flat+cos", epochs=epochs, steps_per_epoch=len(loader)
    )
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            points = batch["pfcands"]
            loss = events.condensation_loss(model(points), batch.labels().labels, points.event)
            optimizer.zero_grad()
            loss.total.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.total.item())
        print(f"epoch {epoch + 1}: condensation loss {np.mean(losses):.2f}")


def train_head(head: nn.Module, features: torch.Tensor, targets: torch.Tensor) -> None:
    optimizer = training.make_optimizer(head, "adam", 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        events.objectness_loss(head(features), targets).backward()
        optimizer.step()


def main(out: Path, n_events: int = 1024, epochs: int = 8) -> dict[str, float]:
    torch.manual_seed(0)
    events.write_events(out / "train", simulate(n_events, seed=0))
    events.write_events(out / "val", simulate(n_events // 8, seed=1))
    train, val = (events.EventDataset(split, root=out) for split in ("train", "val"))
    loaders = training.make_loaders(train, batch_size=16, collate=events.collate)
    held_out = events.collate(val)

    model, head = Clusterer(), objectness_head()
    before = rand_index(held_out, find_clusters(model, held_out))
    train_clusterer(model, loaders.train, epochs)
    some = events.collate(train[index] for index in range(n_events // 4))
    train_head(head, *describe_clusters(some, find_clusters(model, some))[1:])

    training.save(out / "clusterer.pt", model=model, epoch=epochs)
    training.save(out / "objectness.pt", model=head)
    model = training.load_model(f"{__file__}:Clusterer", weights=out / "clusterer.pt")
    head = training.load_model(f"{__file__}:objectness_head", weights=out / "objectness.pt")

    assignment = find_clusters(model, held_out)
    after = rand_index(held_out, assignment)
    _, features, targets = describe_clusters(held_out, assignment)
    accuracy = balanced_accuracy_score(targets, head(features)[:, 0] > 0)
    print(f"held-out adjusted Rand index: {before:.2f} before training, {after:.2f} after")
    print(f"held-out balanced accuracy of the objectness head: {accuracy:.2f}")

    shown = events.collate(val[index] for index in range(3))
    assignment = find_clusters(model, shown)
    clusters, features, targets = describe_clusters(shown, assignment)
    figure = events.plot_objectness(
        shown["pfcands"],
        clusters,
        shown["matrix_element_gen_particles"],
        assignment=assignment,
        targets=targets,
        scores=head(features).sigmoid(),
    )
    figure.savefig(out / "objectness.png")
    print(f"the plot is {out / 'objectness.png'}")
    return {"before": before, "after": after, "accuracy": accuracy}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a new folder; by default, a temporary one")
    torch.set_num_threads(1)  # The tensors are too small for more threads to pay.
    try:
        main(parser.parse_args().out or Path(tempfile.mkdtemp(prefix="trainvet-events-")))
    except TrainvetError as error:
        raise SystemExit(error) from None
