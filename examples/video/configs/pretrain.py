from base import get_config as base_config


def get_config():
    config = base_config()
    config.data.frames = 10
    config.data.context = 2
    config.data.normalize = True
    config.data.workers = 2
    return config
