"""Replays of scripts whose loop, or whose batches, belong to a library."""

import pytest
from planted import at_log, script, told
from replaying import watch_and_replay

LIGHTNING = """
import lightning as L
class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch): return F.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch): self.log("val_loss", self.training_step(batch))
    def configure_optimizers(self): return optimizer
trainer = L.Trainer(
    accelerator="cpu", max_epochs=3, gradient_clip_val=1.0, accumulate_grad_batches=2,
    logger=False, enable_model_summary=False, enable_progress_bar=False,
)
trainer.fit(Classifier(), loader, DataLoader(TensorDataset(X[:16], Y[:16]), 4))
"""
TRANSFORMERS = """
from transformers import Trainer, TrainingArguments
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x, labels): return {"loss": F.cross_entropy(self.net(x), labels)}
arguments = TrainingArguments(
    "out", use_cpu=True, report_to="none", num_train_epochs=4, gradient_accumulation_steps=2,
    disable_tqdm=True, save_strategy="no",
)
samples = [{"x": x, "labels": y} for x, y in zip(X, Y)]
Trainer(Classifier(), arguments, train_dataset=samples).train()
"""
GRAPHS = """
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
edges = torch.tensor([[0], [1]])
graphs = [Data(x.repeat(2 + int(y), 1), edges, y=y) for x, y in zip(X, Y)]
for epoch in range(3):
    for batch in DataLoader(graphs, batch_size=8, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(batch.x), batch.y[batch.batch]).backward()
        optimizer.step()
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("package", "loop"),
    [("lightning", LIGHTNING), ("transformers", TRANSFORMERS), ("torch_geometric", GRAPHS)],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_libraries(package, loop):
    source, starts = script(loop=loop), []
    assert told(watch_and_replay(source, starts)) == at_log(source)
    assert len(starts) == 1
