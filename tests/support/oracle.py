"""Reference results from transformers and PEFT, and measures of the distance from them."""

import numpy as np


def model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(folder, tokens):
    """Returns transformers' logits for one sequence, or for several of the same length."""
    import torch

    batch = torch.tensor(tokens).reshape(-1, np.shape(tokens)[-1])
    with torch.no_grad():
        return model(folder)(batch).logits.numpy().reshape(*np.shape(tokens), -1)


def lora_logits(base, folder, tokens, seed=0, **settings):
    """Saves a random LoRA adapter of rank 4 and alpha 6, and returns PEFT's logits with it."""
    import peft
    import torch

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model(base), config).eval()
    with torch.no_grad():
        for parameter in (each for each in adapted.parameters() if each.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
        return adapted(torch.tensor([tokens])).logits[0].numpy()


def greedy(folder, tokens, count, **options):
    import torch

    limits = {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    limits["attention_mask"] = torch.ones(1, len(tokens))  # or it would mask a chat's pad tokens
    return (
        model(folder)
        .generate(torch.tensor([tokens]), **limits | options)[0, len(tokens) :]
        .tolist()
    )


def log_softmax(scores):
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergences(exact, rough):
    p, q = log_softmax(exact), log_softmax(rough)
    return (np.exp(p) * (p - q)).sum(-1)


def mean_kl(exact, rough):
    return divergences(exact, rough).mean()


def median_kl(exact, rough):
    """Suits random MoE models, where a few tokens whose routing flips would dominate the mean."""
    return np.median(divergences(exact, rough))


def relative_error(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()
