"""Gathering facts about live datasets and loaders. `trainvet.checks.data` judges them."""
