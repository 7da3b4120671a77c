"""Fixtures that several files of live tests share."""

import shutil

import pytest
import torch

from sglang_gdn_cache.harness.reference import Reference


@pytest.fixture
def switch(planted):
    """The file that names a fault, cleared after the test. A test file defines `planted`."""
    yield planted[0]
    planted[0].write_text("")


@pytest.fixture(scope="module")
def changed(model, tmp_path_factory):
    """A judge with other weights, and their folder."""
    judge, folder = Reference(model), tmp_path_factory.mktemp("changed")
    with torch.no_grad():
        judge.model.model.layers[0].linear_attn.in_proj_qkv.weight.neg_()
    shutil.copytree(model, folder, dirs_exist_ok=True)
    judge.model.save_pretrained(folder)
    return judge, folder
