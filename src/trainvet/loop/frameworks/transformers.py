"""transformers' Trainer, which logs, evaluates and saves every 500 steps unless told otherwise."""

import math
from typing import Any

from trainvet.loop.frames import stack
from trainvet.loop.frameworks.trainer import TrainerObserver
from trainvet.setups.frameworks.transformers import is_trainer
from trainvet.setups.setup import RunLength


class TransformersTrainer(TrainerObserver):
    method = "_inner_training_loop"

    def is_trainer(self, value: object) -> bool:
        return is_trainer(value)

    def length_of(self, trainer: Any) -> RunLength:
        state = trainer.state
        try:
            batches = len(trainer.callback_handler.train_dataloader)
        except TypeError:
            return RunLength(state.max_steps)
        per_epoch = math.ceil(batches / trainer.args.gradient_accumulation_steps)
        return RunLength(state.max_steps, state.num_train_epochs, per_epoch)

    def epoch_of(self, trainer: Any) -> object:
        """Read the loop's own variable, since `state.epoch` is that of the last step."""
        return next(f for f in stack() if f.f_code.co_name == self.method).f_locals.get("epoch")

    def is_at_last_batch(self, trainer: Any) -> bool:
        return bool(trainer.accelerator.gradient_state.end_of_dataloader)

    def end_epoch(self, trainer: Any, is_first: bool) -> None:
        args, control = trainer.args, trainer.control
        control.should_epoch_stop = True
        args.eval_delay = 0
        control.should_log |= args.logging_strategy == "steps"
        control.should_evaluate |= args.eval_strategy == "steps"
        control.should_save |= args.save_strategy == "steps" and args.save_steps > 0

    def end_training(self, trainer: Any) -> None:
        trainer.control.should_training_stop = True
