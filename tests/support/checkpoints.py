"""Tiny random checkpoints, and Transformers as the judge of what a model should say."""

import json
import re
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR_TIE = 2e-3

SPECIAL = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{{ preamble }}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog sleeps. Answer: yes or no? 10 times.",
    "Question: which of these is the right answer to the question? The answer is there in the text.",
] * 4


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a BOS, a space put in front, and a token for each byte of an unknown character."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, learned["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def write_tokenizer(folder, make_tokenizer=byte_level_tokenizer):
    """Returns how many tokens it has."""
    tokenizer = make_tokenizer()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
    return tokenizer.get_vocab_size()


def write_checkpoint(
    folder, family="llama", dtype=None, make_tokenizer=byte_level_tokenizer, shard="1GB", **changes
):
    settings = {
        "vocab_size": write_tokenizer(folder, make_tokenizer),
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return write_weights(folder, AutoConfig.for_model(family, **settings | changes), dtype, shard)


def generators(config):
    """A multimodal checkpoint is saved and judged whole, with its tower."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def write_weights(folder, config, dtype=None, shard="1GB"):
    torch.manual_seed(0)
    model = generators(config).from_config(config)
    # The default start has zero biases, unit gains and flat attention, behind which mistakes would hide.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if re.search(r"norm|Norm\.weight|ln_.\.weight", name) else 0.0, 0.2)
    # By default bfloat16's values, held as float32: `dtype=auto` is then float32 on every CPU.
    model.to(dtype or torch.bfloat16).to(dtype or torch.float32).save_pretrained(folder, max_shard_size=shard)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Judge(NamedTuple):
    model: torch.nn.Module
    tokenizer: object

    @torch.inference_mode()
    def logprobs(self, ids, last):
        """The next-token distributions at the last positions, from one plain forward pass."""
        logits = self.model(torch.tensor([ids]), logits_to_keep=last, use_cache=False).logits
        return logits[0, -last:].log_softmax(-1)

    def assert_greedy(self, prompt_ids, result, tolerance=NEAR_TIE / 2):
        """Each token is Transformers' choice after the tokens before it, or in a near-tie with that."""
        output = result["output_ids"]
        assert output
        expected = self.logprobs(prompt_ids + output[:-1], len(output))
        chosen = expected[range(len(output)), output]
        assert (expected.amax(-1) - chosen).max() < NEAR_TIE
        ours = torch.tensor([entry[0] for entry in result["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(ours, chosen, atol=tolerance, rtol=0)


def load_transformers(model):
    weights = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False).eval()
    return Judge(weights, AutoTokenizer.from_pretrained(model))


def write_adapter(folder, base, seed=0, spread=0.1, load=load_transformers, **settings):
    """Made by PEFT, with random factors. Returns PEFT's merged model, as the judge of it."""
    from peft import LoraConfig, get_peft_model  # Slow to import.

    judge = load(base)
    torch.manual_seed(seed)
    model = get_peft_model(judge.model, LoraConfig(**{"target_modules": "all-linear"} | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # It starts at zero.
            parameter.data.normal_(0, spread)
    model.save_pretrained(folder)
    return judge._replace(model=model.merge_and_unload().eval())
