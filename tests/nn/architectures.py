"""Tiny models of transformers and timm, each with a batch. `python -m` of this pipelines them all."""

import argparse
import copy
import functools
import sys
import traceback

import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import Pipeline, placement, split

ROWS, MICROBATCHES = 7, 3

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MIXTURE = GROUPED | {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SEQ2SEQ = {"decoder_start_token_id": 1}
T5 = SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 3}
BART = SEQ2SEQ | {
    "decoder_layers": 3,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
IMAGES = {"image_size": 32, "patch_size": 8, "num_labels": 5}

TRANSFORMERS = {
    "CausalLM": {
        "llama": GROUPED | {"tie_word_embeddings": True},
        "mistral": GROUPED | {"sliding_window": 4},
        "qwen2": GROUPED,
        "qwen3": GROUPED,
        "gemma2": GROUPED | {"sliding_window": 4},
        "gemma3_text": GROUPED | {"sliding_window": 4},
        "phi": {},
        "phi3": {},
        "olmo2": {},
        "granite": {},
        "cohere": {},
        "starcoder2": GROUPED,
        "gpt2": {},
        "gptj": {"rotary_dim": 4},
        "gpt_neox": {},
        "gpt_bigcode": {},
        "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
        "bloom": {},
        "falcon": {},
        "mpt": {},
        "mamba": {"state_size": 4},
        "mixtral": MIXTURE | {"num_local_experts": 4},
        "qwen3_moe": MIXTURE | {"num_experts": 4, "moe_intermediate_size": 16},
        "gpt_oss": MIXTURE | {"num_local_experts": 4, "sliding_window": 4},
    },
    "MaskedLM": {
        "bert": {},
        "roberta": {},
        "albert": {"embedding_size": 16},
        "distilbert": {"hidden_dim": 48},
        "electra": {"embedding_size": 16},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        "modernbert": {"cls_token_id": 1, "sep_token_id": 2},
    },
    "Seq2SeqLM": {"t5": T5, "mt5": T5, "bart": BART, "pegasus": BART},
    "SequenceClassification": {"xlm-roberta": {"num_labels": 5}, "llama": {"num_labels": 5}},
    "ImageClassification": {
        "vit": IMAGES,
        "beit": IMAGES | {"use_shared_relative_position_bias": True},
        "dinov2": IMAGES,
        "convnext": {"num_labels": 5, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]},
    },
}

TIMM = {
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 24, "depth": 4},
    "deit_tiny_distilled_patch16_224": {"img_size": 32, "embed_dim": 24, "depth": 4},
    "eva02_tiny_patch14_224": {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 4},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "embed_dim": 12, "depths": (2, 2), "num_heads": (3, 3)},
    "convnext_atto": {"dims": (8, 16, 24, 32)},
    "mixer_s16_224": {"img_size": 32},
    "resnet10t": {},
    "mobilenetv3_small_050": {},
}


def text(task):
    ids = torch.randint(3, 64, (ROWS, 10))
    mask = torch.arange(10) < torch.arange(ROWS)[:, None] + 3
    labels = torch.randint(5, (ROWS,)) if task == "SequenceClassification" else ids.masked_fill(~mask, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def images():
    return torch.randn(ROWS, 3, 32, 32), torch.randint(5, (ROWS,))


def from_transformers(task, name, **changes):
    """Returns the model, and the arguments of `forward_backward`."""
    import transformers

    config = transformers.AutoConfig.for_model(name, **SIZES | TRANSFORMERS[task][name] | changes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    is_visual = task == "ImageClassification"
    return (
        model,
        (),
        dict(zip(("pixel_values", "labels"), images(), strict=True)) if is_visual else text(task),
    )


def from_timm(name):
    inputs, target = images()
    model = import_timm().create_model(name, num_classes=5, **TIMM[name])
    return model, (inputs,), {"target": target, "loss_fn": cross_entropy}


@functools.cache
def import_timm():
    """torchvision's compiled operators do not load beside torch for the CPU, and timm uses none of them."""
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    import timm

    return timm


def backward_in_one_process(model, args, kwargs):
    if "loss_fn" in kwargs:
        loss = kwargs["loss_fn"](model(*args), kwargs["target"])
    elif getattr(model.config, "output_router_logits", False):  # The router's loss is each microbatch's own.
        parts = [
            {key: value[rows] for key, value in kwargs.items()}
            for rows in torch.arange(ROWS).tensor_split(MICROBATCHES)
        ]
        counts = [(part["labels"][:, 1:] != -100).sum() for part in parts]
        loss = sum(model(**part).loss * count for part, count in zip(parts, counts, strict=True)) / sum(
            counts
        )
    else:
        loss = model(**kwargs).loss
    loss.backward()
    return loss.detach()


def gradients_of(model):
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def check(workers, make):
    torch.manual_seed(0)
    local, args, kwargs = make()
    model = split(copy.deepcopy(local.eval()), workers).wait()  # Without dropout, or batch statistics.
    assert len(set(placement(model).values())) == len(workers)
    pipeline = Pipeline(model, microbatches=MICROBATCHES)
    for _ in range(2):
        expected = backward_in_one_process(local, args, kwargs)
        assert_close(pipeline.forward_backward(*args, **kwargs).wait(), expected, rtol=1e-4, atol=1e-5)
    assert_close(gradients_of(model), gradients_of(local), rtol=1e-3, atol=1e-4)
    inputs = {key: value for key, value in kwargs.items() if key not in ("target", "loss_fn")}
    with torch.no_grad():
        outputs = pipeline(*args, **inputs).wait(), local(*args, **inputs)
    assert_close(*(getattr(each, "logits", each) for each in outputs), rtol=1e-3, atol=1e-4)
    assert pipeline.train().wait() is None and pipeline.forward_backward(*args, **kwargs).wait().isfinite()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("library", choices=["transformers", "timm"])
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if options.library == "timm":
        import_timm()
        makers = [(name, functools.partial(from_timm, name)) for name in TIMM]
    else:
        makers = [
            (name, functools.partial(from_transformers, task, name))
            for task, names in TRANSFORMERS.items()
            for name in names
        ]
    makers, failed = [each for each in makers if each[0] in (options.names or [each[0]])], []
    with aiorpc.spawn(3, start_method="fork") as workers:
        for name, make in makers:
            try:
                check(list(workers)[: 2 if name == "albert" else 3], make)
            except Exception:
                failed.append(name)
                print(name, traceback.format_exc(), flush=True)
    print(f"{len(makers) - len(failed)} of {len(makers)} agree with one process", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
