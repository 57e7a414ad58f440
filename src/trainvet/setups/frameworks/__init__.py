"""How each framework wraps, steps and loads a set-up. None is imported here.

To add one, declare a `Framework` in a new module and give it a row.
"""

from trainvet.setups.frameworks import (
    accelerate,
    deepspeed,
    diffusers,
    lightning,
    peft,
    timm,
    transformers,
)

# The first that offers a loader is taken.
FRAMEWORKS = (
    diffusers.FRAMEWORK,
    peft.FRAMEWORK,
    deepspeed.FRAMEWORK,
    transformers.FRAMEWORK,
    accelerate.FRAMEWORK,
    lightning.FRAMEWORK,
    timm.FRAMEWORK,
)
