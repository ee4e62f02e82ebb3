"""The example trains a local model to the same losses with both attentions, and stops if they differ."""

import runpy
import sys

import pytest
import torch

from ci.layout import ROOT
from padded_attn.integrations import transformers as integration

transformers = pytest.importorskip("transformers")


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=8, initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("a b c a\n\nc c b\n\nb a a c\n\n" * 2)

    def run(steps=2):
        options = f"--text={tmp_path / 'text'}", "--tokens=16", f"--steps={steps}", "--learning-rate=0.01"
        monkeypatch.setattr(sys, "argv", ["finetune_packed.py", str(tmp_path), *options])
        runpy.run_path(str(ROOT / "examples" / "finetune_packed.py"), run_name="__main__")

    return run


def test_the_losses_agree_and_fall(run_example, capsys):
    run_example()
    out = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines()}
    assert "6 documents in 2 rows" in out and "The losses agree" in out
    assert float(rows["2"][0]) < float(rows["1"][0])
    assert len(rows["ms"]) == 2


def test_documents_that_see_each_other_fail(run_example, monkeypatch):
    attend = integration.attend
    monkeypatch.setattr(integration, "attend", lambda x, options: attend(x._replace(segment_ids=None), options))
    with pytest.raises(SystemExit, match="LOSSES DIFFER"):
        run_example()


def test_too_little_text_is_named(run_example):
    with pytest.raises(SystemExit, match="only 2 of 3 rows"):
        run_example(steps=3)
