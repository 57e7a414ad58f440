"""Trains tiny runs with the Trainer, PEFT, accelerate and diffusers: real_runs.py FOLDER

It is a script because accelerate keeps its state in globals, and FSDP needs processes.
"""

import os
import sys
from pathlib import Path

import torch


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def net():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8))


def run_trainer(folder, model, **options):
    import accelerate
    import transformers

    data = [{"input_ids": (ids := torch.arange(n, n + 4)), "labels": ids} for n in range(8)]
    options = {"learning_rate": 0.01, "per_device_train_batch_size": 2} | options
    steps = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
    quiet = {"report_to": [], "disable_tqdm": True, "label_names": ["labels"]}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, **steps, **quiet, **options)
    if "fsdp" in options:  # accelerate turns it on only for GPUs, although FSDP2 runs on gloo
        state = accelerate.PartialState._shared_state
        state["distributed_type"] = accelerate.DistributedType.MULTI_GPU
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


def run_fsdp(folder, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
    for name, kind in [("fsdp", "SHARDED_STATE_DICT"), ("fsdp_full", "FULL_STATE_DICT")]:
        config = {"version": 2, "state_dict_type": kind}
        run_trainer(folder / name, llama(), fsdp=True, fsdp_config=config, ddp_backend="gloo")


def run_accelerate(folder, models, *, is_automatic=True, before_save=None, **options):
    import accelerate

    project = accelerate.utils.ProjectConfiguration(
        folder, automatic_checkpoint_naming=is_automatic
    )
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 2) for optimizer in optimizers]
    accelerator.prepare(*models, *optimizers, *schedulers)
    if before_save:
        accelerator.register_save_state_pre_hook(before_save)
    for step in (2, 4):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            sum(parameter.square().sum() for parameter in model.parameters()).backward()
            optimizer.step()
            scheduler.step()
        accelerator.save_state(None if is_automatic else folder / f"checkpoint-{step}", **options)


def run_diffusers(folder):
    """As its example scripts do: a hook saves each model into a subfolder."""
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [2], "layers_per_block": 1, "norm_num_groups": 1}
    unet = diffusers.UNet2DModel(**blocks, **sizes, add_attention=False)

    def save_unet(models, weights, path):
        weights.pop()
        for name in ("unet", "unet_ema"):
            unet.save_pretrained(f"{path}/{name}")

    run_accelerate(folder, [unet], is_automatic=False, before_save=save_unet)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)


def run_in_one_process(folder):
    run_trainer(folder / "trainer", llama())
    run_trainer(folder / "peft", lora())
    # With a higher loss taken for better, the final model is that of the first checkpoint.
    highest = {"metric_for_best_model": "loss", "greater_is_better": True}
    run_trainer(folder / "loads_best", llama(), load_best_model_at_end=True, **highest)
    run_accelerate(folder / "accelerate", [net()])
    run_accelerate(folder / "gan", [net(), net()], is_automatic=False, safe_serialization=False)
    run_diffusers(folder / "diffusers")
    for step in (2, 4):
        llama().save_pretrained(folder / f"sharded/step_{step}", max_shard_size=1200)


if __name__ == "__main__":
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401 (once, before the forks)

    folder, children = Path(sys.argv[1]), []
    for rank in (0, 1):
        children.append(os.fork())
        if children[-1] == 0:
            run_fsdp(folder, rank)
            os._exit(0)
    run_in_one_process(folder)
    sys.exit(sum(os.waitpid(child, 0)[1] != 0 for child in children))
