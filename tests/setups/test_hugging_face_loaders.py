"""`dryload` beside what transformers, PEFT and diffusers really load."""

import copy
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import alarms, document_of
from torch import nn

from trainvet import dryload, plan

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}


def codes(result):
    return [code for _, code, _ in alarms(result)]


def bert(kind="BertForSequenceClassification", layers=1, **options):
    config = transformers.BertConfig(
        num_hidden_layers=layers, max_position_embeddings=8, **SIZES | options
    )
    return getattr(transformers, kind)(config)


def experts(layers=1):
    config = transformers.MixtralConfig(
        num_hidden_layers=layers, num_local_experts=2, num_key_value_heads=2, **SIZES
    )
    return transformers.MixtralForCausalLM(config)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """With both pretraining heads, and the names that the published BERT has."""
    folder = tmp_path_factory.mktemp("pretrained")
    bert("BertForPreTraining").save_pretrained(folder)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    state = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value.clone()
        for key, value in state.items()
    }
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("BertForPreTraining", {}, []),
        ("BertModel", {}, []),
        ("BertForMaskedLM", {}, []),
        ("BertForSequenceClassification", {}, []),
        ("BertForSequenceClassification", {"layers": 2}, ["missing-keys", "unexpected-keys"]),
        ("BertModel", {"layers": 0}, ["unexpected-keys"]),
        ("BertModel", {"vocab_size": 40}, ["shape-mismatch"]),
    ],
)
def test_the_keys_are_those_of_from_pretrained(pretrained, capfd, kind, options, expected):
    model = bert(kind, **options)
    before = model.config.to_dict(), torch.get_rng_state().tolist()
    result = dryload(pretrained, nn.DataParallel(model))
    assert (model.config.to_dict(), torch.get_rng_state().tolist()) == before
    assert capfd.readouterr() == ("", "")
    _, real = type(model).from_pretrained(
        pretrained, config=model.config, output_loading_info=True, ignore_mismatched_sizes=True
    )
    assert {*result.missing} == {*real["missing_keys"]}
    assert {*result.unexpected} == {*real["unexpected_keys"]}
    mismatched = {key if isinstance(key, str) else key[0] for key in real["mismatched_keys"]}
    ours = {m["key"].removeprefix("bert.") for m in result.mismatched}
    assert ours == {key.removeprefix("bert.") for key in mismatched}  # as 4.46 names the file's
    assert (codes(result), result.rename) == (expected, None)
    assert document_of(result)["loader"] == "from_pretrained"


def test_a_head_that_was_lost_or_resized_is_no_new_head(tmp_path):
    model = bert()
    model.save_pretrained(tmp_path)
    (resized,) = dryload(tmp_path, bert(num_labels=5)).findings
    assert "ignore_mismatched_sizes=True" in resized.hint
    state = {key: value for key, value in model.state_dict().items() if "classifier" not in key}
    model.save_pretrained(tmp_path, state_dict=state)
    assert codes(dryload(tmp_path, model)) == ["missing-keys"]


def test_a_bare_state_dict_gets_no_conversions(pretrained, save):
    state, model = safetensors.torch.load_file(pretrained / "model.safetensors"), bert()
    result = dryload(save(state), model)
    assert {*result.missing} == {*model.load_state_dict(state, strict=False).missing_keys}
    assert "'bert.embeddings.LayerNorm.weight'" in result.rename["code"]
    assert result.rename["layers"] == {}


def trainer_of(model, folder):
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 6
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        save_steps=2,
        warmup_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows)


def test_the_trainer_resumes_without_from_pretraineds_conversions(tmp_path):
    pytest.importorskip("transformers", minversion="5")  # which converts experts
    trainer_of(experts(), tmp_path).train()
    folder = tmp_path / "checkpoint-2"
    assert dryload(folder, experts()).findings == ()
    assert codes(dryload(folder, experts(2))) == ["missing-keys"]
    trainer = trainer_of(experts(), tmp_path)
    result = dryload(folder, trainer)
    assert trainer.optimizer is None
    assert "from_pretrained on this folder" in result.findings[0].hint
    trainer._load_from_checkpoint(str(folder))
    saved = transformers.MixtralForCausalLM.from_pretrained(folder).state_dict()
    live = trainer.model.state_dict()
    assert {*result.missing} == {key for key in live if not live[key].equal(saved[key])}
    advised = trainer_of(transformers.MixtralForCausalLM.from_pretrained(folder), tmp_path)
    assert dryload(folder, advised).findings == ()
    advised._load_from_checkpoint(str(folder))
    assert all(value.equal(saved[key]) for key, value in advised.model.state_dict().items())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_sharded_layout_of_fsdp(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict

    trainer = trainer_of(bert("BertForMaskedLM"), tmp_path)
    trainer.create_optimizer_and_scheduler(6)
    weights, state = get_state_dict(trainer.model, trainer.optimizer)
    checkpoint.save({"model": weights}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")
    checkpoint.save({"optimizer": state}, checkpoint_id=tmp_path / "optimizer_0")
    torch.save(trainer.lr_scheduler.state_dict(), tmp_path / "scheduler.pt")
    trainer.state.save_to_json(tmp_path / "trainer_state.json")
    model = bert("BertForMaskedLM")
    result = dryload(tmp_path, trainer_of(model, tmp_path))
    assert (result.findings, result.loaded_fraction, len(result.next_rates)) == ((), 1, 2)
    assert "state-order" not in [entry.check for entry in result.skipped]
    model.bert.embeddings.position_embeddings.requires_grad_(False)
    (frozen,) = dryload(tmp_path, trainer_of(model, tmp_path)).findings
    assert "no longer in it: bert.embeddings.position_embeddings.weight" in frozen.message


def adapted(base=None, name="default", **options):
    options = {"r": 2, "target_modules": ["query", "value"], "task_type": "SEQ_CLS"} | options
    return peft.get_peft_model(base or bert(), peft.LoraConfig(**options), name)


def test_a_run_of_the_trainer_with_an_adapter(tmp_path):
    def build():
        return trainer_of(adapted(bert("BertForMaskedLM"), task_type=None), tmp_path)

    trainer, rates = build(), []

    class Record(transformers.TrainerCallback):
        def on_step_begin(self, *arguments, optimizer, **keywords):
            rates.append(optimizer.param_groups[0]["lr"])

    trainer.add_callback(Record())
    trainer.train()
    result = dryload(tmp_path / "checkpoint-2", build())
    assert (result.findings, result.loaded_fraction) == ((), 1)
    assert result.next_rates[0][:4] == rates[2:]
    assert "mid-epoch, at 0.667" in result.to_text(width=300)
    assert plan(build()).rates[0] == rates


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS", bias="all"),
        lambda: peft.LoraConfig(r=2, target_modules=["query", "word_embeddings"], use_dora=True),
        lambda: peft.LoraConfig(r=2, target_modules=["key"], layers_to_transform=[1]),
        lambda: peft.LoraConfig(r=2, target_modules=["word_embeddings"]),
        lambda: peft.VeraConfig(r=2, target_modules=["query"]),
        lambda: peft.LNTuningConfig(target_modules=["LayerNorm"]),
        lambda: peft.IA3Config(task_type="SEQ_CLS"),
        lambda: peft.PromptEncoderConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_fits_its_model_and_its_base_model(tmp_path, config):
    if config().is_prompt_learning:
        pytest.importorskip("peft", minversion="0.14")  # 0.13 cannot load these itself
    peft.get_peft_model(bert(layers=2), config()).save_pretrained(tmp_path)
    for model in (bert(layers=2), peft.get_peft_model(bert(layers=2), config())):
        result = dryload(tmp_path, model)
        assert (result.findings, result.loaded_fraction) == ((), 1)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    adapted().save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (lambda: adapted(name="french"), []),
        (lambda: adapted(r=4), ["shape-mismatch"]),
        (lambda: adapted(bert(num_labels=3)), ["shape-mismatch"]),
        (lambda: adapted(target_modules=["query"]), ["unexpected-keys"]),
        (lambda: adapted(target_modules=["query", "key", "value"]), ["missing-keys"]),
        (lambda: adapted(modules_to_save=["pooler"]), ["missing-keys"]),
    ],
)
def test_the_verdict_is_that_of_load_adapter(adapter, model, expected):
    pytest.importorskip("peft", minversion="0.22")  # for strict_adapter_check
    model = model()
    result = dryload(adapter, model)
    assert codes(result) == expected
    assert "leave them out" not in result.to_text(width=300)
    try:
        model.load_adapter(adapter, model.active_adapter, strict_adapter_check="error")
    except (RuntimeError, KeyError):
        assert expected
    else:
        assert not expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, []),
        ({"hidden_size": 4}, ["shape-mismatch"]),
        ({"layers": 2}, ["missing-keys"]),
        ({"kind": "BertModel"}, ["missing-keys", "unexpected-keys"]),
    ],
)
def test_the_verdict_on_a_base_model_is_that_of_from_pretrained(adapter, options, expected):
    pytest.importorskip("peft", minversion="0.22")  # for strict_adapter_check
    assert codes(dryload(adapter, bert(**options))) == expected
    try:
        peft.PeftModel.from_pretrained(bert(**options), adapter, strict_adapter_check="error")
    except (RuntimeError, KeyError, AttributeError, ValueError):
        assert expected
    else:
        assert not expected


def test_each_named_adapter_has_its_folder(tmp_path):
    def build(rank):
        model = adapted()
        model.add_adapter("french", peft.LoraConfig(r=rank, target_modules=["query", "value"]))
        return model

    build(4).save_pretrained(tmp_path)
    for place, name in (("adapter_model.safetensors", "default"), ("french", "french")):
        result = dryload(tmp_path / place, build(4))
        assert (result.findings, result.loader) == ((), f"PEFT, into {name!r}")
    assert codes(dryload(tmp_path / "french", build(2))) == ["shape-mismatch"]


def test_an_adapter_with_a_wrappers_prefix_gets_a_rename_that_works(save):
    trained, model = adapted(task_type=None), adapted(task_type=None)
    state = {f"module.{k}": v for k, v in peft.get_peft_model_state_dict(trained).items()}
    names = {"state": state, "model": model}
    exec(dryload(save(state), model).rename["code"], names)
    peft.set_peft_model_state_dict(model, names["state"])
    loaded = peft.get_peft_model_state_dict(model)
    assert all(value.equal(state[f"module.{key}"]) for key, value in loaded.items())


def test_whole_state_dicts_and_adapters_inside_other_modules(save):
    model = adapted()
    assert dryload(save(model.state_dict()), model).loader == "load_state_dict"
    assert "missing-keys" in codes(dryload(save(model.state_dict()), bert()))
    base = dryload(save(bert().state_dict()), model)
    assert (base.rename, "add the adapter afterwards" in base.findings[0].hint) == (None, True)
    outer = nn.ModuleDict({"net": model})
    state = {key: value for key, value in outer.state_dict().items() if "lora_" in key}
    assert dryload(save(state), outer).findings == ()
    state.popitem()
    assert codes(dryload(save(state), outer)) == ["missing-keys"]


def test_from_pretrained_builds_on_the_meta_device(pretrained, adapter, monkeypatch):
    pytest.importorskip("transformers", minversion="4.57")  # which can load onto that device
    built, models = [], sys.modules["transformers.modeling_utils"]
    original = vars(models.PreTrainedModel)["from_pretrained"]

    def build():
        sys.modules[models.__name__] = models  # as if the target were the first to import it
        base = transformers.AutoModelForSequenceClassification.from_pretrained(pretrained)
        built.append(peft.PeftModel.from_pretrained(base, adapter, is_trainable=True))
        return built[-1]

    expected = plan(build).parameters
    monkeypatch.delitem(sys.modules, models.__name__)
    assert plan(build, meta=True).parameters == expected
    assert all(parameter.is_meta for parameter in built[-1].parameters())
    assert dryload(adapter, build, meta=True).findings == ()
    assert vars(models.PreTrainedModel)["from_pretrained"] is original


def test_diffusers_takes_the_older_names_of_attention_blocks(tmp_path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    model.save_pretrained(tmp_path)
    file = tmp_path / "diffusion_pytorch_model.safetensors"
    state = {k.replace("to_q", "query"): v for k, v in copy.deepcopy(model).state_dict().items()}
    safetensors.torch.save_file(state, file)
    assert not any(AutoencoderKL.from_pretrained(tmp_path, output_loading_info=True)[1].values())
    assert dryload(file, model).findings == ()
    del state["quant_conv.bias"]
    safetensors.torch.save_file(state, file)
    assert dryload(file, model).missing == ["quant_conv.bias"]


def test_the_lora_file_of_a_pipeline(tmp_path):
    pytest.importorskip("diffusers", minversion="0.33")  # for adapters on an autoencoder
    from diffusers import AutoencoderKL
    from diffusers.utils import convert_state_dict_to_diffusers

    def build(rank=None):
        model = AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
        if rank:
            model.add_adapter(peft.LoraConfig(r=rank, target_modules=["to_q"]))
        return model

    state = convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(build(2)))
    file = tmp_path / "pytorch_lora_weights.safetensors"
    safetensors.torch.save_file({f"unet.{key}": value for key, value in state.items()}, file)
    assert dryload(file, build(2)).findings == dryload(file, build()).findings == ()
    assert codes(dryload(file, build(3))) == ["shape-mismatch"]


@pytest.mark.parametrize("meta", [False, True])
def test_what_the_target_has_loaded_and_resized_is_a_note(tmp_path, meta):
    bert().save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification

    def loaded(**options):
        model = kind.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)
        model.resize_token_embeddings(40)
        return model

    def from_config():
        return kind.from_config(transformers.AutoConfig.from_pretrained(tmp_path, num_labels=5))

    result = dryload(tmp_path, lambda: loaded(num_labels=5), meta=meta)
    assert ([f.severity for f in result.findings], len(result.mismatched)) == (["note"], 3)
    for build in (from_config, lambda: loaded(intermediate_size=4)):
        assert codes(dryload(tmp_path, build, meta=meta)) == ["shape-mismatch"]


def test_the_trainer_schedules_an_optimizer_that_it_was_given(tmp_path):
    trainer = trainer_of(bert(), tmp_path)
    expected = plan(trainer).rates[:1]
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), trainer.args.learning_rate)
    before = trainer.optimizer.state_dict(), set(vars(trainer.optimizer))
    planned = plan(trainer)
    assert (planned.optimizer, planned.rates) == ("SGD", expected)
    assert (trainer.optimizer.state_dict(), set(vars(trainer.optimizer))) == before


def test_no_rename_drops_the_adapter_of_a_whole_model():
    result = dryload((model := adapted()).state_dict(), bert())
    assert (result.rename, "merge_and_unload" in result.findings[0].hint) == (None, True)
    assert dryload(model.merge_and_unload().state_dict(), bert()).findings == ()


@pytest.mark.parametrize("alpha", [8, 64])
def test_an_adapter_that_would_be_scaled_differently(adapter, alpha):
    result = dryload(adapter, adapted(lora_alpha=alpha))
    assert ("lora_alpha=8" in " ".join(result.assumptions)) == (alpha != 8)
