"""Adapters that the real peft has saved. The module that it saved them from gives the expected outputs."""

import shutil

import pytest
import torch
from torch import nn

import torchfit

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

IDS = torch.arange(12).view(2, 6)
pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    )


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))


def classifier(name="default", **settings):
    return peft.get_peft_model(bert(), peft.LoraConfig(**{"task_type": "SEQ_CLS", "r": 2, **settings}), name)


def language_model(kind=peft.LoraConfig, **settings):
    return peft.get_peft_model(gpt2(), kind(task_type="CAUSAL_LM", **settings))


def trained(module, folder, **options):
    for weight in module.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight)
    module.save_pretrained(folder, **options)
    return module


def assert_same_outputs(first, second):
    found, expected = (one.cpu().eval()(input_ids=IDS).logits for one in (first, second))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        classifier,
        lambda: classifier(use_dora=True, bias="all"),
        language_model,
        lambda: language_model(target_modules=["wte", "c_attn"], modules_to_save=["ln_f"]),
        lambda: language_model(peft.IA3Config),
        lambda: language_model(peft.PromptTuningConfig, num_virtual_tokens=2),
    ],
)
@pytest.mark.parametrize("name", ["", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_loads(tmp_path, build, name):
    saved = trained(
        build(), tmp_path, safe_serialization=not name.endswith("bin"), save_embedding_layers=True
    )
    model = torchfit.Model(build())
    model.load_weights(tmp_path / name)
    assert_same_outputs(model.module, saved)


def test_a_renamed_file_loads_into_the_active_adapter_of_a_nested_model(tmp_path):
    saved, inner = trained(classifier(), tmp_path), classifier("idle")
    inner.add_adapter("mine", peft.LoraConfig(task_type="SEQ_CLS", r=2))
    inner.set_adapter("mine")
    path = shutil.move(tmp_path / "adapter_model.safetensors", tmp_path / "lora.safetensors")
    torchfit.Model(nn.ModuleDict({"text": inner, "head": nn.Linear(2, 1)})).load_weights(path)
    assert_same_outputs(inner, saved)


def test_an_adapter_loads_into_layers_that_peft_has_injected(tmp_path):
    saved = trained(language_model(), tmp_path)
    module = peft.inject_adapter_in_model(peft.LoraConfig(), gpt2())
    torchfit.Model(module).load_weights(tmp_path)
    assert_same_outputs(module, saved)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: classifier(r=4), r"lora_A.weight has shape \[2, 8\] in the file but \[4, 8\]"),
        (lambda: classifier(lora_alpha=16), "lora_alpha is 8 in adapter_config.json but 16"),
        (lambda: classifier(init_lora_weights="pissa"), "init_lora_weights is True"),
        (lambda: classifier(target_modules=["query"]), "value.lora_A.weight is not in the module"),
        (
            lambda: classifier(target_modules=["query", "key", "value"]),
            "key.lora_A.weight is not in the file",
        ),
        (lambda: classifier(modules_to_save=["pooler"]), "pooler.dense.weight is not in the file"),
        (lambda: language_model(peft.PromptEncoderConfig, num_virtual_tokens=2), "inference_mode"),
        (bert, "the module has no adapters"),
        (lambda: nn.ModuleList([classifier(), classifier()]), "module.0 and module.1 each have their own"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(tmp_path, build, message):
    trained(classifier(), tmp_path)
    model = torchfit.Model(build(), "cpu")
    with pytest.raises(ValueError, match=message):
        model.load_weights(tmp_path)
    torch.testing.assert_close(model.module.state_dict(), build().state_dict(), rtol=0, atol=0)


def test_skip_mismatch_loads_the_rest(tmp_path):
    saved, module = trained(classifier(), tmp_path), classifier(modules_to_save=["pooler"])
    with pytest.warns(UserWarning, match="pooler"):
        torchfit.Model(module).load_weights(tmp_path, skip_mismatch=True)
    assert_same_outputs(module, saved)


@pytest.mark.parametrize("trainable_only", [False, True])
def test_our_own_file_of_a_loaded_and_frozen_adapter_loads_under_pefts_name(tmp_path, trainable_only):
    saved = trained(classifier(), tmp_path)
    model, later = torchfit.Model(classifier().requires_grad_(False)), torchfit.Model(classifier())
    model.load_weights(tmp_path)
    model.save_weights(tmp_path / "adapter_model.safetensors", trainable_only=trainable_only)
    later.load_weights(tmp_path / "adapter_model.safetensors")
    assert_same_outputs(later.module, saved)
