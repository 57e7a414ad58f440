"""A config for each experiment, on top of base.py."""

import os

import base


def small():
    config = base.get_config()
    config.run_name = "small"
    config.dataset = os.path.join(os.getcwd(), "data")
    config.pretrained.model = os.path.join(os.getcwd(), "tokenizer")
    config.resolution = 32
    return config


def regularised():
    config = small()
    config.run_name = "regularised"
    config.train.beta = 0.04
    return config


def get_config(name):
    return globals()[name]()
