"""Checkpoints that say what a test wants: one-hot embeddings, idle layers, a head that maps
each token to the next. They ignore attention, so they prove nothing about the cache."""

import itertools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from finback.hub import dummy
from finback.models.registry import parse_config
from support import tiny

# The three ways in which R1's templates end; support.shared has the official ones.
TEMPLATES = {
    "first": dummy.TEMPLATE.replace("<think>\\n", ""),
    "later": dummy.TEMPLATE,
    "0528": (
        "{{ bos_token }}{% for m in messages %}{{ '<｜User｜>' + m.content + '<｜Assistant｜>' "
        "if m.role == 'user' else m.content.split('</think>')[-1] + eos_token }}{% endfor %}"
    ),
}

_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = dict(
    zip(_PRINTABLE + sorted(set(range(256)) - set(_PRINTABLE)), _ALPHABET, strict=True)
)


def save(
    folder,
    thought,
    answer,
    *,
    template=TEMPLATES["later"],
    whole_tags=True,
    loop=False,
    ponder=False,
    skips=False,
    quits=False,
    tool_markers=(),
    after_results=(),
):
    """`thought` and `answer` are lists of tokens, as text or bytes. With `loop` the answer repeats
    for ever, and with `ponder` the thought. One that `skips` opens no thought by itself, and one
    that `quits` ends its turn inside the thought.
    `after_results` is what it says once a tool has answered."""
    vocabulary = [*_ALPHABET, "ĊĊ", *dummy.MARKERS[: 6 if whole_tags else 4], *tool_markers]
    markers = vocabulary[257:]

    def new(pieces):
        # A suffix that decodes to nothing lets the same text be two tokens.
        tokens = []
        for piece in pieces:
            if piece not in tool_markers:
                data = piece if isinstance(piece, bytes) else piece.encode()
                vocabulary.append(
                    piece := "".join(map(_SPELLING.get, data)) + f"№{len(vocabulary)}"
                )
            tokens.append(piece)
        return tokens

    opening = ["<think>"] if whole_tags else new(["<th", "ink", ">"])
    closing = ["</think>"] if whole_tags else new(["</", "think", ">"])
    said = new(answer)
    mused = new([*thought, "\n"])
    chain = ["<｜Assistant｜>", *opening, "Ċ", *mused, *closing, "ĊĊ", *said]
    chain.append(said[0] if loop else dummy.EOS)
    concluded = ["<｜tool▁outputs▁end｜>", *new(after_results), dummy.EOS] if after_results else []

    ids = {piece: i for i, piece in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.BPE(ids, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(Regex(r"№\d+"), ""), decoders.ByteLevel()]
    )
    tokenizer.add_tokens([AddedToken(m, special="▁" in m, normalized=False) for m in markers])
    tiny.write_tokenizer(folder, tokenizer.to_str(), template)

    following = dict.fromkeys(vocabulary, said[0]) | dict(itertools.pairwise(chain))
    following |= dict(itertools.pairwise(concluded))
    following |= {mused[-2]: mused[0]} if ponder else {}
    following |= {mused[-2]: dummy.EOS} if quits else {}
    following |= {"<｜Assistant｜>": said[0]} if skips else {}
    write_model(folder, [ids[following[piece]] for piece in vocabulary])
    return folder


def save_caller(folder, name, arguments):
    """It thinks and calls one function, and when it has the result it says "It is done."."""
    markers = [
        f"<｜tool▁{n}▁{end}｜>"
        for n in ("calls", "call", "outputs", "output")
        for end in ("begin", "end")
    ]
    call = [markers[0], markers[2], "function", "<｜tool▁sep｜>", name, "\n```json\n"]
    text = json.dumps(arguments)
    call += [text[: len(text) // 2], text[len(text) // 2 :], "\n```", markers[3], markers[1]]
    return save(
        folder,
        ["Let", " me", " ask."],
        call,
        template=TEMPLATES["first"],
        tool_markers=[*markers, "<｜tool▁sep｜>"],
        after_results=["It is", " done."],
    )


def save_scripts(folder, markers, template, scripts):
    """A model with other `markers`, the first of which is its end token. It says each script from
    its first token on. A piece is a marker, a byte, or else a new token. Where two scripts share a
    token, the one before it decides what follows, and failing that the earliest script.
    That takes attention, which is sharp enough only in fp32."""
    vocabulary, chains = [*_ALPHABET, *markers], []
    for script in scripts:
        chains.append(chain := [])
        for piece in script:
            spelt = piece if piece in markers else "".join(map(_SPELLING.get, piece.encode()))
            if spelt not in vocabulary:
                vocabulary.append(spelt := f"{spelt}№{len(vocabulary)}")
            chain.append(vocabulary.index(spelt))
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(Regex(r"№\d+"), ""), decoders.ByteLevel()]
    )
    tokenizer.add_special_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": markers[0], "chat_template": template}
    tiny.write_json(folder / "tokenizer_config.json", config)

    pairs = [pair for chain in chains for pair in itertools.pairwise(chain)]
    following = dict.fromkeys(range(len(vocabulary)), len(_ALPHABET)) | dict(reversed(pairs))
    after_two = {
        (chain[i], chain[i + 1]): chain[i + 2]
        for chain in reversed(chains)
        for i in range(len(chain) - 2)
    }
    exceptions = [(*two, third) for two, third in after_two.items() if following[two[1]] != third]
    write_model(folder, list(following.values()), exceptions)
    return folder


def write_model(folder, following, exceptions=()):
    """An exception is three tokens, of which the first two lead to the last."""
    size, head = len(following), 64 if exceptions else 16
    width = size + len(exceptions)
    config = {"model_type": "llama", "vocab_size": size, "hidden_size": width, "head_dim": head}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
    tiny.write_json(folder / "config.json", config | {"max_position_embeddings": 1 << 20})
    shapes = parse_config(config, "").graph().shapes
    tensors = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"] += np.eye(size, width)
    tensors["model.norm.weight"] += 1
    tensors["lm_head.weight"][following, range(size)] = 4
    if exceptions:
        _look_back(tensors, size, exceptions)
    save_file(tensors, folder / "model.safetensors")


def _look_back(tensors, size, exceptions):
    """Every query is every key turned back by one position, so a token attends to the one before
    it, and copies from it a flag for each exception that this one may begin."""
    q, k, v, o = (tensors[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkvo")
    half = len(q) // 2
    angles = 10000.0 ** -(np.arange(half) / half)
    tensors["model.layers.0.input_layernorm.weight"] += 1
    q += np.concatenate([np.cos(angles), -np.sin(angles)])[:, None]
    k[:half] = 1
    for flag, (before, token, following) in enumerate(exceptions):
        v[flag, before], o[size + flag, flag] = 1, q.shape[1] ** -0.5
        tensors["lm_head.weight"][following, [token, size + flag]] = 3, 2
