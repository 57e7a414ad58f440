"""Splitting the name of a key or a field into words."""

import re
from functools import lru_cache

from trainvet.core.tree import Path

_PREFIXED = re.compile(r"(valid|val|train|test|eval|best)(.+)")


def vocabulary(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


# Words in a metric's name. A name with words of both sets, such as `dice_loss`, is a loss.
LOWER_IS_BETTER = vocabulary(
    "loss losses error err mse mae rmse mape smape msle nll ppl perplexity wer cer fid kid lpips",
    "bpd bpc regret cost eer epe kl crps brier ade fde mpjpe",
)
HIGHER_IS_BETTER = vocabulary(
    "acc accuracy top precision prec recall f1 fscore auc auroc auprc ap map iou miou dice bleu",
    "rouge rougel rougelsum meteor cider psnr ssim reward return r2 ndcg mrr correlation pearson",
    "spearman spearmanr mcc kappa fitness success em jaccard accs accuracies",
)
METRIC_WORDS = LOWER_IS_BETTER | HIGHER_IS_BETTER | {"metric", "score"}


def ordered_words(name: str) -> list[str]:
    """Return the words of a name: best and loss for `bestLoss`, `best_loss` and `bestloss`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name[-200:]).lower()
    found: list[str] = []
    for word in re.findall(r"[a-z0-9]+", spaced):
        parts = _PREFIXED.fullmatch(word)
        found += parts.groups() if parts and parts[2] in METRIC_WORDS else [word]
    return found


@lru_cache(1024)
def word_set(name: str) -> frozenset[str]:
    """Return its words, also without digits: val, top1, top and acc for `val/Top1_acc`."""
    found = ordered_words(name)
    return frozenset([*found, *(word.rstrip("0123456789") for word in found)]) - {""}


@lru_cache(1024)
def path_words(path: Path) -> frozenset[str]:
    """Return the words of every string key in the path."""
    return frozenset().union(*(word_set(key) for key in path if isinstance(key, str)))
