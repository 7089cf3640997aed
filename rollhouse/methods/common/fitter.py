"""The base of what `rollhouse fit` trains."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from rollhouse.engine.agent import Learner
from rollhouse.engine.tensors import Tensors
from rollhouse.runs.progress import say, waiting


class Fitter(Learner):
    """Fits a model by gradient steps. Its policy holds that as `model`, which puts it in the run's checkpoints."""

    supports_data_parallel = True
    trains_policy: ClassVar[bool] = False  # whether its run holds a policy that can act alone, and so be a teacher

    @abstractmethod
    def learn(self, key: Tensor, steps: int) -> Tensors:
        """Take one gradient step, after `steps`. Returns the metrics to log."""

    @abstractmethod
    def verdicts(self) -> list[str]:
        """How the fitted model compares with doing without it, on data that it did not learn from."""

    def after_training(self, visible: bool) -> bool:
        if visible:
            with waiting("scoring the model"), torch.no_grad():
                lines = self.verdicts()
            for line in lines:
                say(line)
        return False
