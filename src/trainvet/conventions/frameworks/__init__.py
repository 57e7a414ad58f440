"""A module per framework. None imports its framework: objects are recognised by their attributes.

To add one, declare a `Framework` in a new module and give it a row here.
"""

from trainvet.conventions.frameworks import (
    fairseq,
    hugging_face,
    keras,
    lightning,
    mmengine,
    pytorch,
    timm,
    trainvet_training,
    ultralytics,
)

# If a checkpoint has the keys of two frameworks for one fact, the earlier framework wins.
FRAMEWORKS = (
    pytorch.FRAMEWORK,
    trainvet_training.FRAMEWORK,
    lightning.FRAMEWORK,
    hugging_face.FRAMEWORK,
    timm.FRAMEWORK,
    mmengine.FRAMEWORK,
    fairseq.FRAMEWORK,
    ultralytics.FRAMEWORK,
    keras.FRAMEWORK,
)
