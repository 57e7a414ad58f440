"""Tokenizers from folders and from memory."""

import json
import pickle
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from chatting import ASSISTANT, BOS, EOS, PAD, TEMPLATE, USER, make_core, make_tokenizer

import trainvet
from trainvet.tokens.chat_turns import chat_turns
from trainvet.tokens.live import held_tokenizer
from trainvet.tokens.options import TokenOptions


def read(given):
    return TokenOptions.of(given).tokenizer


def test_a_folder_gives_what_the_live_tokenizer_does(tmp_path):
    make_tokenizer("</s>").save_pretrained(tmp_path)
    saved, live = read(tmp_path), read(make_tokenizer("</s>"))
    assert (
        replace(saved, name=live.name)
        == live
        == read(SimpleNamespace(tokenizer=make_tokenizer("</s>")))
    )
    assert (saved.bos, saved.pad, saved.turns) == (BOS, EOS, ((USER,), (ASSISTANT,), EOS))


def test_an_older_folder_and_a_bare_file(tmp_path):
    make_core().save(str(tmp_path / "tokenizer.json"))
    assert read(tmp_path / "tokenizer.json").pad == PAD
    templates = [{"name": "default", "template": TEMPLATE}]
    config = {"pad_token": {"content": "</s>"}, "chat_template": templates, "bos_token": 5}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert (read(tmp_path).pad, read(tmp_path).turns.user) == (EOS, (USER,))


def test_a_folder_with_a_bare_vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n##s\n")
    with pytest.raises(trainvet.TrainvetError, match="transformers cannot load it"):
        read(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    tokenizer = read(tmp_path)
    assert (tokenizer.pad, tokenizer.decode([5, 6])) == (0, "cats")


@pytest.mark.parametrize("command", [trainvet.trace, partial(trainvet.audit, timeout=0)])
def test_a_tokenizer_that_only_the_factory_had(command):
    def factory():
        trainer = SimpleNamespace(processing_class=make_core())
        samples = [{"input_ids": np.array(trainer.processing_class.encode("<s><s>hi").ids)}]
        return pytest.importorskip("torch").utils.data.DataLoader(samples)

    assert "double-bos" in [finding.code for finding in command(factory).findings]


def test_a_spawned_worker_gets_the_ids():
    tokenizer = read(make_tokenizer())
    assert len(sent := pickle.dumps(tokenizer)) < 1000
    assert pickle.loads(sent) == tokenizer


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("gpt2", "no such folder"),
        (".", "has no tokenizer.json"),
        ("x.json", "no valid"),
        (3, "int"),
    ],
)
def test_what_is_no_tokenizer(given, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.json").write_bytes(b"{\xff")
    with pytest.raises(trainvet.TrainvetError, match=words):
        read(given)


def test_a_tokenizer_of_the_users_own():
    own = SimpleNamespace(vocab_size=3, decode=lambda ids: "".join("abc"[id] for id in ids))
    assert read(own).decode([2, 0, 7]) == "ca"


@pytest.mark.parametrize(
    "attack",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 99999999999 }}",
        "{% if",
    ],
)
def test_a_template_that_misbehaves_is_left_out(attack):
    assert chat_turns(attack + TEMPLATE, {}, {}, lambda text: list(text.encode())) is None


def test_turns_whose_headers_are_ordinary_words():
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{% generation %}{{ m.content }}</s>"
        "{% endgeneration %}{{ '\n' }}{% endfor %}"
    )
    encode = make_tokenizer().encode
    turns = chat_turns(template, {}, {EOS: "</s>"}, encode)
    assert turns == (tuple(encode("<s>user")), tuple(encode("<s>a")), EOS)


def test_a_tokenizer_is_found_where_collators_keep_it():
    core = make_core()
    processor = SimpleNamespace(processor=SimpleNamespace(tokenizer=core))
    for holder in (lambda texts: core.encode(texts), partial(print, tokenizer=core), processor):
        assert held_tokenizer([("dataset", None), ("collator", holder)]).origin == "collator"
    (larger := make_core()).add_tokens(["extra"])
    assert held_tokenizer([("script", [core, larger])]) is None


class Uncompiled:
    """A Tokenizer of tokenizers 1.0, which has settings and cannot encode."""

    padding = SimpleNamespace(pad_id=EOS)
    add_special_tokens = None

    def __init__(self):
        self.core = make_core()

    def from_str(self, text):
        return self

    def compile(self):
        core = self.core
        names = ["encode", "decode", "id_to_token", "token_to_id", "get_vocab_size"]
        methods = {name: getattr(core, name) for name in names}
        return SimpleNamespace(added_tokens=core.get_added_tokens_decoder(), **methods)


def test_a_tokenizer_that_must_be_compiled(tmp_path, monkeypatch):
    make_core().save(str(tmp_path / "tokenizer.json"))
    expected = replace(read(tmp_path), pad=EOS)
    assert replace(read(Uncompiled()), name=expected.name) == expected
    monkeypatch.setitem(sys.modules, "tokenizers", SimpleNamespace(Tokenizer=Uncompiled()))
    assert read(tmp_path) == expected
