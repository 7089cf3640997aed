"""An operator's torch form is what a CUDA graph holds if its kernel is dropped, so it too must keep fixed shapes."""

import torch
from rearrange_tools import on, task, write
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from rollhouse.envs.rearrange.env import LangRearrange


class TorchForms(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        if function.namespace == "rollhouse":
            self.seen.add(function.name())
            found = OPDEFS[function.name()].torch_form(*args)
            assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in results]
        return results


def test_the_torch_forms_run_on_meta_and_give_the_declared_results(tmp_path):
    env = LangRearrange(
        3, "meta", tasks=write(tmp_path, task(on("pear", "sofa"), "pear sink")), resolution=16, depth=True
    )
    with TorchForms() as forms:
        env.reset(task=torch.zeros(3, dtype=torch.int64, device="meta"))
        env.step(env.expert_action("search"))
    assert len(forms.seen) == 4
