"""SmolLM2 safetensors -> Q8_0 GGUF without torch. pip install gguf huggingface_hub"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

d = Path(
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"],
    )
)
c, tk, tc = (
    json.loads((d / f).read_text())
    for f in ("config.json", "tokenizer.json", "tokenizer_config.json")
)
H, KV, L = c["num_attention_heads"], c["num_key_value_heads"], c["num_hidden_layers"]
w = gguf.GGUFWriter(sys.argv[1], "llama")
w.add_block_count(L)
w.add_context_length(c["max_position_embeddings"])
w.add_embedding_length(c["hidden_size"])
w.add_feed_forward_length(c["intermediate_size"])
w.add_head_count(H)
w.add_head_count_kv(KV)
w.add_rope_freq_base(c["rope_theta"])
w.add_rope_dimension_count(c["hidden_size"] // H)
w.add_layer_norm_rms_eps(c["rms_norm_eps"])
vocab = sorted(tk["model"]["vocab"], key=tk["model"]["vocab"].get)
special = {t["id"] for t in tk["added_tokens"] if t["special"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(vocab)
w.add_token_types([3 if i in special else 1 for i in range(len(vocab))])
w.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tk["model"]["merges"]])
w.add_bos_token_id(c["bos_token_id"])
w.add_eos_token_id(c["eos_token_id"])
w.add_add_bos_token(False)
w.add_chat_template(tc["chat_template"])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, L)
raw = (d / "model.safetensors").read_bytes()
n = struct.unpack("<Q", raw[:8])[0]
for k, m in json.loads(raw[8 : 8 + n]).items():
    if k == "__metadata__":
        continue
    assert m["dtype"] == "BF16"
    a, b = m["data_offsets"]
    t = (
        (np.frombuffer(raw[8 + n + a : 8 + n + b], "<u2").astype("<u4") << 16)
        .view("<f4")
        .reshape(m["shape"])
    )
    if h := {"q_proj": H, "k_proj": KV}.get(k.split(".")[-2]):  # llama.cpp's RoPE layout
        t = t.reshape(h, 2, -1, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
    name, Q = names.get_name(k, try_suffixes=(".weight",)), gguf.GGMLQuantizationType.Q8_0
    if t.ndim == 2:
        w.add_tensor(name, gguf.quants.quantize(t, Q), raw_dtype=Q)
    else:
        w.add_tensor(name, t)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
