"""Loading a checkpoint so that each process reads its own part."""

import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import Pipeline, from_pretrained, split
from aiorpc.nn.splitting import unread
from tests.nn import architectures
from tests.nn.models import stack
from tests.nn.test_split_transformers import CLOSE, IDS, llama


@pytest.fixture
def auto():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM


def assert_loads_alike(cls, folder, workers, **options):
    ours, theirs = (
        from_pretrained(cls, folder, workers, **options).wait(),
        cls.from_pretrained(folder, **options),
    )
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (ours.training, ours.generation_config) == (False, theirs.generation_config)
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    assert_close(ours(IDS % 64).logits, theirs(IDS % 64).logits)


@pytest.mark.parametrize("kind", ["shards", "bin", "variant", "bfloat16", "untied"])
def test_it_gives_what_transformers_gives(auto, plain_workers, tmp_path, kind):
    model, options = (
        llama(),
        {"variant": {"variant": "ema"}, "bfloat16": {"dtype": torch.bfloat16}}.get(kind, {}),
    )
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(
        tmp_path, max_shard_size="30KB" if kind == "shards" else "1GB", variant=options.get("variant")
    )
    if kind == "bin":
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    if kind == "untied":
        state = load_file(file := tmp_path / "model.safetensors") | {"lm_head.weight": torch.randn(100, 32)}
        save_file({key: each.clone() for key, each in state.items()}, file, {"format": "pt"})
    assert_loads_alike(auto, tmp_path, plain_workers, **options)


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox"])
def test_keys_and_tensors_are_converted_both_ways(auto, plain_workers, tmp_path, name):
    architectures.from_transformers("CausalLM", name, intermediate_size=256)[0].save_pretrained(
        tmp_path / "in"
    )
    assert_loads_alike(auto, tmp_path / "in", plain_workers)
    from_pretrained(auto, tmp_path / "in", plain_workers).wait().save_pretrained(tmp_path / "out")
    assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("in", "out")))


def bytes_received(worker):
    return worker.stats().wait()["bytes_received"]


def lose_the_disk():
    unread.File.is_here = lambda _: False


@pytest.mark.heavy
def test_only_a_worker_without_the_files_is_sent_its_tensors(auto, tmp_path):
    architectures.from_transformers("CausalLM", "llama", intermediate_size=2048)[0].save_pretrained(tmp_path)
    with aiorpc.spawn(2) as workers:
        workers[1].call(lose_the_disk).wait()
        assert_loads_alike(auto, tmp_path, workers)
        assert bytes_received(workers[0]) < 500_000 < bytes_received(workers[1])


def test_another_file_at_the_same_path_is_not_the_checkpoint(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"one")
    file = unread.File.at(path)
    assert file.is_here() and not file._replace(stamp=(3, file.stamp[1] - 1)).is_here()


def test_a_quantized_checkpoint_is_refused_by_name(auto, plain_workers, tmp_path):
    (model := llama()).config.save_pretrained(tmp_path)
    key = "model.layers.1.mlp.up_proj.weight"
    state = {name: each.clone() for name, each in model.state_dict().items()}
    save_file(state | {key: state[key].to(torch.int8)}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"{key}' is quantized"):
        from_pretrained(auto, tmp_path, plain_workers).wait()
    with pytest.raises(ValueError, match="quantized"):
        split(model, plain_workers, checkpoint=tmp_path).wait()


def test_bad_arguments_are_refused_at_once(auto, plain_workers):
    with pytest.raises(TypeError, match="model class"):
        from_pretrained(nn.Linear, "any", plain_workers)
    with pytest.raises(TypeError, match="device_map"):
        from_pretrained(auto, "any", plain_workers, device_map="auto")


def test_one_shard_of_several_is_refused(plain_workers, tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="30KB")
    with pytest.raises(ValueError, match="lacks"):
        split(llama(), plain_workers, checkpoint=sorted(tmp_path.glob("model-*"))[1]).wait()


def test_weights_that_are_tied_only_in_the_model_are_refused(plain_workers, tmp_path):
    save_file((model := stack(2)).state_dict(), tmp_path / "any.safetensors")
    model[1][0].weight = model[0][0].weight
    with pytest.raises(ValueError, match="untie them"):
        split(model, plain_workers, checkpoint=tmp_path).wait()


def test_the_index_chooses_among_files_unless_there_is_a_whole_one(plain_workers, tmp_path):
    old, new = stack(2).state_dict(), {key: each + 1 for key, each in stack(2).state_dict().items()}
    save_file(old, tmp_path / "a.safetensors")
    save_file(new, tmp_path / "b.safetensors")
    homes = dict.fromkeys(old, "a.safetensors") | {"1.0.bias": "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for expected in old | {"1.0.bias": new["1.0.bias"]}, new:
        assert_close(
            dict(split(stack(2), plain_workers, checkpoint=tmp_path).wait().state_dict()), dict(expected)
        )
        save_file(new, tmp_path / "model.safetensors")


def test_a_base_checkpoint_fills_a_peft_model(plain_workers, tmp_path):
    from peft import LoraConfig, get_peft_model

    llama().save_pretrained(tmp_path)
    expected = get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False))
    model = get_peft_model(llama(), LoraConfig(r=2, init_lora_weights=False))
    with torch.no_grad():
        for each in (each for each in model.parameters() if not each.requires_grad):
            each.zero_()
    assert_close(
        split(model, plain_workers, checkpoint=tmp_path).wait()(IDS).logits, expected(IDS).logits, **CLOSE
    )


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_smollm2_with_lora_has_one_processs_losses(auto, tmp_path):
    from peft import LoraConfig, get_peft_model

    name, found = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    ids = torch.randint(1000, (8, 24), generator=torch.Generator().manual_seed(0))

    def step(model, pipeline, optimizer):
        optimizer.zero_grad()
        if pipeline:
            loss = pipeline.forward_backward(input_ids=ids, labels=ids).wait()
        else:
            (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        return loss.item()

    with aiorpc.spawn(3, max_restarts=1) as workers:
        for is_split in True, False:
            load = (
                auto.from_pretrained
                if not is_split
                else lambda *a, **k: from_pretrained(auto, *a, workers, **k).wait()
            )
            model = load(name, dtype=torch.float32)
            torch.manual_seed(0)
            model, losses = get_peft_model(model, LoraConfig()).train(), []
            optimizer = torch.optim.AdamW(model.parameters())
            pipeline = is_split and Pipeline(model, microbatches=4)
            with aiorpc.nn.Recovery(model, optimizer) as recovery:
                for number in range(3):
                    if is_split and number == 2:
                        os.kill(workers[1].stats().wait()["pid"], signal.SIGKILL)
                    losses.append(recovery.step(step, model, pipeline, optimizer).wait())
            assert len(recovery.failures) == is_split
            model.save_pretrained(tmp_path)
            found.append(losses)
    assert found[0] == pytest.approx(found[1], abs=1e-3) and found[0][2] < found[0][0]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_has_the_attributes_of_its_moment(auto, plain_workers, tmp_path, is_reentrant):
    import peft

    llama().save_pretrained(tmp_path)
    gradients = []
    for base in from_pretrained(auto, tmp_path, plain_workers).wait(), auto.from_pretrained(tmp_path):
        base.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).train()
        loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
        with torch.no_grad(), model.disable_adapter():
            model(input_ids=IDS, use_cache=False)
        loss.backward()
        gradients.append([each.grad.clone() for each in model.parameters() if each.requires_grad])
    assert_close(*gradients)


def test_an_adapters_folder_loads(auto, plain_workers, tmp_path):
    import peft

    llama().save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(
        auto.from_pretrained(tmp_path / "base"), peft.LoraConfig(init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    assert_loads_alike(auto, tmp_path / "adapter", plain_workers)


def test_a_write_while_loading_is_refused_only_if_its_result_is_used(tmp_path):
    save_file({"weight": torch.ones(3)}, tmp_path / "model.safetensors")
    weight = unread.tensors_in(tmp_path / "model.safetensors")["weight"]
    (doubled := weight * 2).detach()[:1].zero_()
    assert_close(unread.Reader().view(weight.recipe), torch.ones(3))
    for use in doubled.sum, weight.detach().zero_:
        with pytest.raises(NotImplementedError, match="in place"):
            use()
