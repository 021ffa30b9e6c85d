"""Describes a BERT-shaped sentence encoder to a GGUF writer. Its vector is the mean over the tokens."""

import json

import gguf
from safetensors.numpy import load_file

_SPECIAL = {"unk": "[UNK]", "pad": "[PAD]", "bos": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def describe_network(writer, config):
    setters = {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "max_position_embeddings": writer.add_context_length,
        "layer_norm_eps": writer.add_layer_norm_eps,
        "type_vocab_size": writer.add_token_type_count,
    }
    for key, setter in setters.items():
        setter(config[key])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)


def respelled(piece):
    """WordPiece marks the pieces that continue a word. llama.cpp marks those that start one."""
    return piece[2:] if piece.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{piece}"


def describe_tokenizer(writer, folder):
    ids = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    tokens = [respelled(piece) for piece in sorted(ids, key=ids.get)]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for role, token in _SPECIAL.items():
        tokens[ids[token]], kinds[ids[token]] = token, gguf.TokenType.CONTROL
        getattr(writer, f"add_{role}_token_id")(ids[token])
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)


def add_weights(writer, config, file):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, weights in load_file(file).items():
        if name.startswith(("pooler.", "embeddings.position_ids")):
            continue
        is_matrix = name.startswith("encoder.") and weights.ndim > 1
        kind = gguf.GGMLQuantizationType.Q8_0 if is_matrix else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), gguf.quantize(weights, kind), raw_dtype=kind)
