"""The all-gather and the scatter of standalone layers, in their rarer uses."""

import torch
from loadstone_tp import TensorParallel

import loadstone
from tests.models import TOKENS, tiny
from tests.tp.checks import assert_same_pass, close

PLAN = {"q_proj": "colwise_gather_output", "o_proj": "rowwise_split_input"}


def test_standalone_layers_take_a_second_gradient_and_train_compiled(ranks):
    def second_gradient(model):
        embeddings = model.get_input_embeddings()(TOKENS).detach().requires_grad_()
        loss = model(inputs_embeds=embeddings, labels=TOKENS).loss
        (gradient,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), embeddings)[0]

    def check():
        model, whole = (tiny(num_hidden_layers=1, attn_implementation="eager") for _ in range(2))
        model = loadstone.distribute(model, TensorParallel(plan=PLAN))
        close(second_gradient(model), second_gradient(whole), "the second gradient")
        model.compile(backend="aot_eager")
        assert_same_pass(model.train(), whole)
        torch.compiler.reset()

    ranks(3).run(check)
