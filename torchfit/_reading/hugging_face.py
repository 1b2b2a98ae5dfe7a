"""What Hugging Face's configs and output types tell, however deeply the model is wrapped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from torchfit._base.output_format import Task
from torchfit._base.torch_internals import unwrap

_PROBLEMS: dict[Any, Task] = {
    "single_label_classification": "multiclass",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SOFTMAX_ENDINGS = ("Classification", "MultipleChoice", "ForMaskedLM", "SemanticSegmentation", "ForCTC")


def _models_in(module: nn.Module) -> list[Any]:
    """From the outermost to the innermost."""
    return [part for part in module.modules() if "config" in vars(part) and _is_a(part, "PreTrainedModel")]


def _is_a(item: Any, *endings: str) -> bool:
    return any(base.__name__.endswith(endings) for base in type(item).__mro__)


def holds_model(module: nn.Module) -> bool:
    return bool(_models_in(module))


def has_stock_forward(module: nn.Module) -> bool:
    """Whether the outermost `forward` is Hugging Face's or peft's, and not the user's."""
    return str(getattr(unwrap(module).forward, "__module__", "")).startswith(("transformers.", "peft."))


def is_encoder_decoder(module: nn.Module) -> bool:
    """Whether a decoder inside `module` makes its inputs from the labels."""
    models = _models_in(module)
    return any(getattr(one.config, "is_encoder_decoder", False) and one.can_generate() for one in models)


def is_model_output(output: Any) -> bool:
    return isinstance(output, Mapping) and _is_a(output, "ModelOutput")


def is_causal_output(module: nn.Module, output: Any, units: int) -> bool:
    """Whether `output`, with `units` on its last axis, holds the logits of a causal language model."""
    if type(output).__name__.startswith("CausalLMOutputWith"):
        return True
    heads = [one.get_output_embeddings() for one in _models_in(module) if _is_a(one, *_CAUSAL_ENDINGS)]
    return any(getattr(one, "out_features", None) == units for one in heads) and not is_encoder_decoder(
        module
    )


def configured_task(module: nn.Module, units: int) -> Task | None:
    """The `problem_type` of a model that has `units` labels."""
    configs = [one.config for one in _models_in(module) if getattr(one.config, "num_labels", None) == units]
    return next(filter(None, (_PROBLEMS.get(getattr(one, "problem_type", None)) for one in configs)), None)


def trains_with_softmax(module: nn.Module, output: Any, units: int) -> bool:
    """Whether the output is that of a model whose own loss, unless told otherwise, is a cross-entropy."""
    models = [one for one in _models_in(module) if _is_a(one, *_SOFTMAX_ENDINGS, *_CAUSAL_ENDINGS)]
    widths = [getattr(one.config, name, None) for one in models for name in ("num_labels", "vocab_size")]
    return units in widths or (bool(models) and is_model_output(output))


def router_weight(module: nn.Module) -> float:
    """The share that a mixture of experts gives its `aux_loss` in its own loss."""
    weights = [getattr(one.config, "router_aux_loss_coef", 0.0) for one in _models_in(module)]
    return float(next(filter(None, weights), 0.0))
