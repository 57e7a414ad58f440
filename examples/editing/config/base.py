import ml_collections


def get_config():
    config = ml_collections.ConfigDict()
    config.run_name = ""
    config.seed = 42
    config.dataset = ""
    config.resolution = 512
    config.pretrained = ml_collections.ConfigDict({"model": ""})
    config.sample = ml_collections.ConfigDict({"num_steps": 40, "guidance_scale": 2.5})
    config.train = ml_collections.ConfigDict({"batch_size": 1, "learning_rate": 3e-4, "beta": 0.0})
    return config
