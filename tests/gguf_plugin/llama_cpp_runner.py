"""Logits from llama.cpp itself, with every setting taken from the file."""

import contextlib

import llama_cpp
import numpy as np
import torch


def llama_cpp_logits(path, ids, context=256):
    """The logits after each of `ids`. The cache is float32, so that float32 files are exact."""
    llama_cpp.llama_backend_init()
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = context
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
    options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    with contextlib.ExitStack() as stack:
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        assert model, f"llama.cpp cannot load {path}."
        stack.callback(llama_cpp.llama_model_free, model)
        session = llama_cpp.llama_init_from_model(model, options)
        assert session, f"llama.cpp cannot run {path}."
        stack.callback(llama_cpp.llama_free, session)
        batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
        stack.callback(llama_cpp.llama_batch_free, batch)
        batch.n_tokens = len(ids)
        for at, token in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        assert llama_cpp.llama_decode(session, batch) == 0
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(session), (len(ids), size))
        return torch.from_numpy(logits.copy())
