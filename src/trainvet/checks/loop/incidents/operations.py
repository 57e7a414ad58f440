"""Why an operation has no finite result or gradient, and the cure."""

from typing import NamedTuple


class Advice(NamedTuple):
    cure: str
    why: str = ""  # follows the operation's name, where its operands would say little
    has_eps: bool = False  # whether the cure adds a number that float16 may round to 0


def _table(rows: dict[str, Advice]) -> dict[str, Advice]:
    return {name: advice for names, advice in rows.items() for name in names.split()}


_LOG = Advice(
    "Keep its argument above 0, as in `x.clamp_min(1e-6).log()`. For a probability, use "
    "`log_softmax`, `logsigmoid` or a loss that takes logits: in float32, 1 - 1e-8 rounds to 1, so "
    "a clamp that close to 1 does nothing. For p * log(p), use `torch.xlogy` or `log_softmax`."
)
_ARC = Advice(
    "Clamp its argument inside the domain, as in `x.clamp(-1 + 1e-6, 1 - 1e-6)`. Rounding can push "
    "a cosine past 1, and at exactly 1 the gradient is infinite."
)
_DIVISION = Advice(
    "Keep the divisor away from 0, as in `d.clamp_min(1e-6)`. A count, a mask's sum, a norm or a "
    "standard deviation is 0 for an empty, all-zero or constant sample. For a norm, use "
    "`F.normalize`."
)
_ZERO_NORM = "Add a larger eps to the norm, or leave out vectors that are all 0."

FORWARD = _table({
    "log log2 log10 log1p logit": _LOG,
    "acos arccos asin arcsin atanh arctanh erfinv": _ARC,
    "div reciprocal remainder fmod floor_divide addcdiv": _DIVISION,
    "sqrt rsqrt": Advice(
        "Clamp what is under the root, as in `x.clamp_min(1e-12).sqrt()`. Rounding can make a "
        "variance or a squared distance slightly negative."
    ),
    "pow float_power": Advice(
        "A negative number has no fractional power, and 0 no negative one. Clamp the base, as in "
        "`x.clamp_min(1e-6) ** p`, or use `x.sign() * x.abs() ** p`."
    ),
    "nll_loss_forward nll_loss2d_forward": Advice(
        "Use `reduction='sum'` and divide by `(labels != ignore_index).sum().clamp_min(1)`, or "
        "drop such samples. Truncation can cut off all labels of a sample.",
        "divides 0 by 0, since every label is ignored or has a class weight of 0",
    ),
    "std var std_mean var_mean": Advice(
        "Pass `correction=0`, or leave out groups of one. For a last batch of one, set "
        "`drop_last=True`.",
        "gets a single value, and divides by n - 1 = 0",
    ),
    "xlogy": Advice(
        "Keep its second argument above 0. In a distribution's `log_prob`, clamp a value at the "
        "edge of the support, such as 0 for a Gamma or 1 for a Beta.",
        "takes the logarithm of a negative number or of 0",
    ),
    "kl_div": Advice(
        "The target must hold probabilities. If it holds their logarithms, pass `log_target=True`.",
        "takes the logarithm of a negative number or of 0",
    ),
    "ctc_loss": Advice(
        "Pass `zero_infinity=True`, or drop such samples. A target needs a frame for each label, "
        "and one more between equal neighbours.",
        "cannot align a target that is too long for its input",
    ),
    "batch_norm": Advice(
        "A running variance must not be negative: look at what loads, averages or changes the "
        "buffers. Keep eps above 0.",
        "takes the root of a variance that is not above 0",
        has_eps=True,
    ),
    "normalize cosine_similarity weight_norm weight_norm_interface": Advice(
        _ZERO_NORM, "divides by a norm of 0", has_eps=True
    ),
    "logdet slogdet linalg.slogdet": Advice(
        "Add a small multiple of the identity. For a negative determinant, use `slogdet`.",
        "gets a matrix whose determinant is not above 0",
    ),
})  # fmt: skip

BACKWARD = _table({
    "log log2 log10 log1p logit xlogy": _LOG,
    "acos arccos asin arcsin atanh arctanh": _ARC,
    "div reciprocal": _DIVISION,
    "sqrt rsqrt": Advice(
        "Put eps under the root, as in `(x + 1e-8).sqrt()`: the root of 0 is 0, but its gradient "
        "is infinite. An eps that is added after the root does not help.",
        has_eps=True,
    ),
    "pow float_power": Advice(
        "Add eps to the base, as in `(x + 1e-8) ** p`: with an exponent below 1, the gradient at 0 "
        "is infinite.",
        has_eps=True,
    ),
    "atan2 arctan2 angle hypot": Advice(
        "Move the point away from (0, 0) first, as in `torch.where(r < eps, eps, x)`.",
        "divides by 0, since both coordinates are 0",
        has_eps=True,
    ),
    "norm linalg.norm linalg.vector_norm normalize cosine_similarity cdist pdist dist": Advice(
        "Use `(x.square().sum(-1) + 1e-8).sqrt()`, or leave out vectors and distances of 0.",
        "divides by a norm of 0",
        has_eps=True,
    ),
    "std std_mean": Advice(
        "Use `(x.var() + 1e-8).sqrt()`.", "divides by 0, since all values are equal"
    ),
    "svd linalg.svd linalg.eigh linalg.eig svd_lowrank pca_lowrank": Advice(
        "Add a little noise to the matrix, or use `svdvals` or `eigvalsh` if you need no vectors.",
        "divides by the gap between two equal singular values or eigenvalues",
    ),
    "kl_div": Advice(
        "Detach the target, or pass its logarithm with `log_target=True`.",
        "takes the logarithm of a target of 0",
    ),
})  # fmt: skip

_EXPONENTIAL = Advice(
    "Clamp the exponent, such as a log-variance. For a softmax, a sigmoid or log(1 + exp(x)), use "
    "`softmax`, `logsumexp`, `sigmoid` or `softplus`, which do not overflow."
)
OVERFLOW = _table({"exp exp2 expm1 sinh cosh": _EXPONENTIAL})

_MASKED_ROW = Advice(
    "Leave each row at least one key, as by unmasking the diagonal, or mask with "
    "`torch.finfo(dtype).min` instead of -inf. Padding causes this in an empty sequence, and on "
    "the left under a causal mask.",
    "gets a row in which every key is masked",
)
MASKED = _table({
    "softmax log_softmax logsumexp max amax scaled_dot_product_attention": _MASKED_ROW,
    "sub": Advice(
        "Mask with `torch.finfo(dtype).min` instead of -inf, or leave the masked elements out.",
        "subtracts one masked value from another",
    ),
    "nll_loss_forward nll_loss2d_forward gather": Advice(
        "Make sure that the mask never covers the label, or ignore such labels.",
        "picks a class that is masked with -inf",
    ),
    "cross_entropy": Advice(
        "With label smoothing or soft targets, every class counts. Mask with a finite value such "
        "as -1e4.",
        "gives weight to a class that is masked with -inf",
    ),
    "mul": Advice(
        "0 * inf is NaN. Apply a mask with `masked_fill`, and for p * log(p) use `torch.xlogy`.",
        "multiplies an infinite value by 0",
    ),
})  # fmt: skip
