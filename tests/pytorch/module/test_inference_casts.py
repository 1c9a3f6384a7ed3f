"""Without gradients, no cast makes the column-wise copy that only backward reads."""

import contextlib
from unittest import mock

import pytest
import torch

from support.modules import build, data, emulation_is_expected, every_module, under
from support.steps import RECIPES
from transformer_engine.kernels.cast import cast, grouped
from transformer_engine.kernels.cast.formats import FEW_ROWS, CastSpec


def _columns_asked_for(module, recipe):
    with contextlib.ExitStack() as stack, under(recipe):
        spies = [
            stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for owner, name in ((cast, "cast"), (grouped, "cast"), (grouped, "cast_members"))
        ]
        module(data(shape=(FEW_ROWS, 2, 32))[0].requires_grad_())  # fewer have casts of their own
    arguments = (each for spy in spies for call in spy.call_args_list for each in call.args)
    return {spec.col for spec in arguments if isinstance(spec, CastSpec)}


@emulation_is_expected
@pytest.mark.parametrize("recipe", RECIPES)
@every_module
def test_nothing_is_made_for_backward(kind, recipe):
    with torch.no_grad():
        assert _columns_asked_for(build(kind), recipe) == {False}
    assert True in _columns_asked_for(build(kind), recipe)
