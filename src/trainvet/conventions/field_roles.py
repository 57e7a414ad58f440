"""What the name of a field in a sample or a batch says about its role.

`audit` uses these words to find inputs and labels, and `view` to decide how to draw a field.
"""

from functools import lru_cache

from trainvet.conventions.name_words import vocabulary, word_set
from trainvet.core.paths import glob_for, path_text
from trainvet.core.tree import Path

ANY_ITEM = "*"  # in the path of a field, it stands for every item of a list

INPUT = vocabulary("x input inputs data sample")
LABEL = vocabulary("label labels target targets y class classes cls category")
TARGET = vocabulary("target targets gt y")  # masks in one task, and images in another
CLASS_MASK = vocabulary("mask masks seg segmentation semantic")
# A mask of tokens or of padding, which does not hold classes.
PADDING_MASK = vocabulary("attention attn pad padding")
NOT_A_LABEL = PADDING_MASK | vocabulary(
    "valid loss weight weights len length lengths size count num instance special source"
)
# Drawn like a class mask, although instance ids are not classes.
ANY_MASK = CLASS_MASK | vocabulary("instance annotation label labels")
METADATA = vocabulary(
    "id idx index uid uuid key name path paths file url filename fname filepath split",
    "meta metadata metas",
)
EDGES = vocabulary("edge edges")  # a graph's `edge_index` is data, despite its last word
SAMPLE = vocabulary("sample example row record image doc document")  # as in `sample_id`

IMAGE = vocabulary("image images img imgs pixel pixels frames video photo rgb")
VIDEO = vocabulary("video videos frames clip clips sequence seq movie")
MAP = vocabulary("depth disparity heatmap heat flow map latent latents logits")
PIXEL_MAP = vocabulary("depth disparity heatmap heatmaps flow normals density")  # of an image
FRAME_STACK = vocabulary("obs observation observations state stack")  # channels are time steps
TOKENS = vocabulary("ids idx idxs indices tokens")
ROWS = vocabulary("box boxes bbox bboxes keypoints points coords embeds embedding embeddings")
DESCRIPTION = LABEL | vocabulary("prompt prompts caption captions text name")
FRAME_NUMBER = vocabulary("frame frames idx idxs index indices t time timestamps")

# The words from which `kinds` tells a field's kind, and those that rule a kind out.
LENGTHS = vocabulary("len lens length lengths seqlen seqlens ilens olens")
NOT_LENGTHS = vocabulary("max min cu sepal petal bill flipper stay")
BOXES = vocabulary("box boxes bbox bboxes")
KEYPOINTS = vocabulary("keypoint keypoints kpt kpts kps landmark landmarks joints")
NOT_COORDINATES = vocabulary(
    "label labels class classes cls id ids mask masks score scores weight weights area areas num",
    "count mode format vis visible visibility valid flags 3d delta deltas offset offsets reg",
    "heatmap heatmaps cam world",
)
UNTRANSFORMED = vocabulary("orig original ori raw meta metas metadata")  # kept for evaluation
ANNOTATIONS = vocabulary("annot annots annotation annotations anno annos ann anns objects")
EDGE_LISTS = vocabulary("index indices edges list")
NODES = vocabulary("x pos z node nodes atom atoms vertices")
FRAMES = vocabulary("input inputs x src frame frames feat feats feature features mel spec ilens")
FRAMES |= vocabulary("audio wav wave waveform speech")
TRANSCRIPT = vocabulary("label labels target targets y tgt text token tokens transcript olens")
ATTENTION = vocabulary("attention attn att")
TEXT = vocabulary(
    "input inputs text texts src source prompt completion chosen rejected caption captions word",
    "words sentence query question answer response context decoder encoder tgt trg target label",
)
TARGET_SEQUENCE = vocabulary("tgt trg transcript transcription phonemes phones chars tags")
ABOUT_TOKENS = vocabulary("type types position positions segment")
NOT_TOKENS = LENGTHS | ABOUT_TOKENS | vocabulary("pos mask masks num count n offset offsets")
NOT_TOKENS |= vocabulary("weight weights start end span spans size sizes shape node image")
NOT_ATTENDED = vocabulary("completion response answer target label")  # such a mask is the loss's
AUDIO = vocabulary("audio audios waveform waveforms wav wavs wave speech")
SPECTROGRAM = vocabulary(
    "mel mels logmel melspec spec specs spectrogram spectrograms fbank fbanks mfcc mfccs"
)
NOT_WAVEFORM = SPECTROGRAM | vocabulary("mask features feats codes tokens ids embedding")
FEATURES = vocabulary("feature features feats numerical continuous cont")
NOT_PICTURES = ROWS | SPECTROGRAM | vocabulary("features feats attention adj adjacency")
NOT_CLASS_MASK = PADDING_MASK | vocabulary("pixel valid loss weight weights causal bool")


def names_spectrogram(words: frozenset[str]) -> bool:
    """Whether it names a spectrogram, as transformers' `input_features` does too."""
    return bool(words & SPECTROGRAM or words == {"input", "features"}) and not words & CLASS_MASK


def names_object_masks(words: frozenset[str]) -> bool:
    """Whether it has a mask for each object. `mask_labels` is Mask2Former's name."""
    return "masks" in words or words >= {"mask", "labels"}


def glob_of_field(field: Path) -> str:
    return "/".join("*" if key == ANY_ITEM else glob_for((key,)) for key in field)


def field_text(path: Path) -> str:
    """Return the path for a sentence, in which a bare index would read as a count."""
    return f"field {text}" if (text := path_text(path))[:1].isdecimal() else text


def name_of(path: Path) -> str:
    """Return the last key of the path that is a name, and not an index."""
    return next((key for key in path[::-1] if isinstance(key, str) and key != ANY_ITEM), "")


@lru_cache(1024)
def words_of(path: Path) -> frozenset[str]:
    """Return the words of the field's own name."""
    return word_set(name_of(path))
