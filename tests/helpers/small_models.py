"""Small rings and small models, and a run of one on the other."""

import torch
import transformers
from torch import nn

import fheaccel as fa
from fheaccel.params.parameters import ckks_params


class Apply(nn.Module):
    """`function(*parts, *inputs)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


SHALLOW = fa.Params.ckks(9, log_n=10, max_value=2**14, insecure=True)
DEEP = fa.Params.ckks(14, log_n=10, max_value=2**14, bootstrap=True, insecure=True)


def lean(scale_bits, depth=14, max_value=64):
    """As `compile` chooses them for a model, but on a small ring."""
    return ckks_params(depth, scale_bits, max_value, 10, None, True, insecure=True, is_lean=True)


def encrypted(program, inputs, device):
    client = fa.Client(program.spec, insecure=True)
    server = fa.Server(program, client.evaluation_keys(), device)
    return client.decrypt(server(client.encrypt(*inputs)))


def small_encoder(kind, head="ForSequenceClassification"):
    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 3}
    sizes["hidden_dim" if kind == "DistilBert" else "intermediate_size"] = 80
    config = getattr(transformers, f"{kind}Config")(vocab_size=50, initializer_range=0.2, **sizes)
    return getattr(transformers, f"{kind}{head}")(config).eval()


def text_batch(samples, tokens):
    real = torch.arange(tokens) < torch.randint(2, tokens + 1, (samples, 1))
    ids = torch.where(real, torch.randint(3, 50, real.shape), 1)
    return {"input_ids": ids, "attention_mask": real.long()}


def small_decoder(kind, layers=2, vocabulary=50, width=64, heads=4, hidden=96, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    sizes["n_inner" if kind == "GPT2" else "intermediate_size"] = hidden
    marks = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    make = getattr(transformers, f"{kind}Config")
    config = make(vocab_size=vocabulary, initializer_range=0.15, **sizes, **marks, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]
