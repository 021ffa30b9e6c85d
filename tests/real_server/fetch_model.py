"""Downloads a model and writes it as GGUF. Runs in the servers' own Python: NAME TARGET."""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import gguf_bert
import gguf_llama
from huggingface_hub import hf_hub_download

SHAPES = {"bert": gguf_bert, "llama": gguf_llama}


def main(model, target):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download(model, file, local_dir=folder)
        config = json.loads((folder / "config.json").read_bytes())
        shape, writer = SHAPES[config["model_type"]], gguf.GGUFWriter(target, config["model_type"])
        shape.describe_network(writer, config)
        shape.describe_tokenizer(writer, folder)
        shape.add_weights(writer, config, folder / "model.safetensors")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
