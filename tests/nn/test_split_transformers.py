"""Hugging Face models, unmodified."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close

import aiorpc
from aiorpc.nn import split
from aiorpc.optim import DistributedOptimizer
from tests.nn.models import assert_same_split_gradients, twins
from tests.support import needs_use_counts

IDS = torch.arange(24).reshape(2, 12) * 7 % 96 + 3
MASK = torch.ones_like(IDS).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"tie_word_embeddings": True, "eos_token_id": None, "pad_token_id": 0}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, **tokens, initializer_range=0.3))


@pytest.fixture
def halves(plain_workers):
    return {"*.layers.[01]": plain_workers[0], "*.layers.[23]": plain_workers[1]}


@pytest.fixture
def everything(plain_workers, halves):
    """The embeddings are tied across two workers."""
    return {"*.embed_tokens": plain_workers[0], **halves, "*lm_head": plain_workers[1]}


def assert_trains_alike(ours, theirs, **tolerances):
    for _ in range(2):
        outputs = [model(input_ids=IDS, attention_mask=MASK, labels=IDS) for model in (ours, theirs)]
        assert_close(outputs[0].logits, outputs[1].logits, **tolerances)
        for each in outputs:
            each.loss.backward()
    assert_same_split_gradients(ours, theirs, **tolerances)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"num_beams": 3},
        {"do_sample": True},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_generate_gives_the_same_tokens(everything, options):
    rows = slice(1 if "prompt_lookup_num_tokens" in options else 0, None)
    texts = []
    for model in twins(llama().eval(), everything):
        torch.manual_seed(1)
        texts += [model.generate(IDS[rows], attention_mask=MASK[rows], max_new_tokens=6, **options)]
        texts += [model.generate(IDS[1:, :5], max_new_tokens=4, **options)]
    assert_close(texts[:2], texts[2:])


def test_the_cache_stays_on_the_workers_and_can_be_reused(plain_workers, halves):
    models, found = twins(llama().eval(), halves), []
    long = torch.arange(2000).reshape(2, -1) % 100
    with torch.no_grad():
        for model in models:
            cache = model(long).past_key_values
            kept = copy.deepcopy(cache)
            before = plain_workers[0].stats().wait()
            found.append([model(IDS[:, :1], cache=each).logits for each in (cache, cache)])
            after = plain_workers[0].stats().wait()
            assert sum(after[key] - before[key] for key in ("bytes_sent", "bytes_received")) < 100_000
            found[-1] += [model(IDS[:, :1], cache=kept).logits, cache.layers[3].keys.clone()]
    assert_close(*found)


def requests_of(forward):
    forward()
    with aiorpc.profile() as profile:
        forward()
    return len(profile.events())


def test_hidden_states_and_attentions_cost_no_more_requests(halves):
    theirs = llama()
    theirs.set_attn_implementation("eager")
    ours, _ = twins(theirs, halves)
    plain, options = requests_of(lambda: ours(IDS)), {"output_hidden_states": True, "output_attentions": True}
    assert requests_of(lambda: ours(IDS, **options)) == requests_of(lambda: ours(IDS)) == plain
    outputs = [model(IDS, **options) for model in (ours, copy.deepcopy(ours), theirs)]
    for each in outputs:
        assert_close((each.hidden_states, each.attentions), (outputs[2].hidden_states, outputs[2].attentions))
        (each.hidden_states[3].square().mean() + each.attentions[1].square().mean()).backward()
    assert_same_split_gradients(ours, theirs, **CLOSE)


def test_a_hook_that_steers_a_layer_shows_in_its_hidden_state(halves):
    found = []
    for model in twins(llama(), halves):
        model.model.layers[1].register_forward_hook(lambda _module, _args, output: output * 2)
        model.model.layers[2].mlp.register_forward_hook(lambda _module, _args, output: output + 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.append(model(IDS, output_hidden_states=True).hidden_states)
    assert_close(*found, **CLOSE)


def hidden_states_of(model):
    return model(IDS, output_hidden_states=True).hidden_states


def test_a_model_that_is_sent_collects_its_hidden_states():
    expected = hidden_states_of(model := llama())  # It has the collecting hooks now.
    with aiorpc.spawn(1) as (worker,):  # One that has never made such a model.
        assert_close(worker.call(hidden_states_of, model).wait(), expected)


@needs_use_counts
def test_adapters_added_after_the_split_move_to_the_workers(everything):
    from peft import LoraConfig, get_peft_model

    models = twins(llama(), everything)
    plain = requests_of(lambda: models[0](IDS))
    adapted = []
    for model in models:
        torch.manual_seed(1)
        adapted.append(get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in adapted]
    assert requests_of(lambda: adapted[0](IDS)) == plain
    assert_trains_alike(*adapted, **CLOSE)
    for optimizer in optimizers:
        optimizer.step()
    assert_close(*(model(IDS).logits for model in adapted), **CLOSE)


def test_resized_embeddings_cost_no_more_requests(everything):
    models = twins(llama(), everything)
    plain = requests_of(lambda: models[0](IDS))
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(108, mean_resizing=False)
    assert requests_of(lambda: models[0](IDS)) <= plain
    assert_trains_alike(*models, **CLOSE)


def test_a_backbone_that_is_placed_whole_returns_its_hidden_states(plain_workers):
    models = twins(llama(), {"model": plain_workers[2]})
    assert_close(*(model(IDS, output_hidden_states=True).hidden_states for model in models))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(everything, when, use_reentrant):
    theirs, options = llama(), {"use_reentrant": use_reentrant}
    if when == "before":
        enable_checkpointing(theirs, options)
    ours = split(llama() if when == "after" else copy.deepcopy(theirs), everything).wait()
    for model in (ours, theirs) if when == "after" else ():
        enable_checkpointing(model, options)
    assert_trains_alike(ours, theirs, **CLOSE)


def test_autocast(halves):
    with torch.autocast("cpu"):
        ours, theirs = twins(llama(), halves)
        for _ in range(2):
            assert_close(ours(IDS).logits, theirs(IDS).logits)


def test_lora_trains_and_is_saved(everything, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    ours, theirs = twins(get_peft_model(llama(), config), everything)
    optimizer = DistributedOptimizer.create(torch.optim.SGD, [ours], lr=0.1).wait()
    assert_trains_alike(ours, theirs, **CLOSE)
    optimizer.step().wait()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    with ours.disable_adapter():
        assert_close(ours(IDS).logits, llama()(IDS).logits, **CLOSE)
    assert_close(ours(IDS).logits, theirs(IDS).logits, **CLOSE)
    ours.save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(llama(), tmp_path)(IDS).logits, theirs(IDS).logits, **CLOSE)


def test_save_pretrained_and_back_onto_other_workers(plain_workers, everything, tmp_path):
    ours, theirs = twins(llama(), everything)
    ours.save_pretrained(tmp_path, max_shard_size="50KB")
    assert_close(type(theirs).from_pretrained(tmp_path).state_dict(), theirs.state_dict())
    with torch.device("meta"):
        empty = llama()
    empty.model.rotary_emb = theirs.model.rotary_emb
    placement = {"model.layers": plain_workers[2], "lm_head": plain_workers[0]}
    assert_trains_alike(split(empty, placement, checkpoint=tmp_path).wait(), theirs, **CLOSE)


def test_an_encoder_and_a_decoder(plain_workers):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 100, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    theirs = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    ours, _ = twins(theirs, {"encoder.block": plain_workers[0], "decoder.block": plain_workers[1]})
    assert_trains_alike(ours, theirs, **CLOSE)
    assert_close(*(model.generate(IDS, max_new_tokens=5) for model in (ours, theirs)))


@pytest.mark.timeout(600)
@pytest.mark.heavy
def test_smollm2_generates_the_same_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **options)
    with aiorpc.spawn(2) as (a, b):  # Not the shared ones, which would stay large.
        split(model, {"model.layers.[0-9]": a, "model.layers.[12][0-9]": b}).wait()
        found = model.generate(**prompt, **options)
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits), **CLOSE)


@pytest.mark.parametrize("family", ["GPTNeoX", "Mixtral"])
def test_a_checkpoint_with_other_names_is_loaded(halves, tmp_path, family):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 4}
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=8)
    saved, model = (getattr(transformers, f"{family}ForCausalLM")(config) for _ in range(2))
    saved.save_pretrained(tmp_path)
    assert_close(split(model, halves, checkpoint=tmp_path).wait().state_dict(), saved.state_dict())


def enable_checkpointing(model, options):
    """By the name that this release of transformers has for it."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)
