"""All that builds on torch's dispatch modes. `_api` imports it when it is first needed."""

from lowbit.torch_backend._overflow._drift import Retries, Run, drifted
from lowbit.torch_backend._overflow._prediction import Predictor
from lowbit.torch_backend._overflow._recording import Recorder
from lowbit.torch_backend._overflow._watcher import Watcher

__all__ = ["Predictor", "Recorder", "Retries", "Run", "Watcher", "drifted"]
