from trainvet.conventions.image_axes import channel_axis as channel_axis
from trainvet.conventions.normalisation import mistake_in as mistake_in
