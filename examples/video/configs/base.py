"""Every key that a config must have."""

from ml_collections import ConfigDict


def get_config():
    data = {"batch_size": 4, "workers": 0, "size": 112, "frames": 15, "context": 1}
    data |= {"sampler": "fixed", "normalize": False, "flip": True}
    return ConfigDict({"seed": 1, "data": data, "optim": {"lr": 1e-4}})
