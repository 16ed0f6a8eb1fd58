"""Axolotl gives each of several processes a GPU. This plugin keeps them on the CPU."""

from axolotl.integrations.base import BasePlugin
from axolotl.utils import environment


class CpuPlugin(BasePlugin):
    def register(self, cfg):
        environment.check_cuda_p2p_support = lambda: True  # it asks the NVIDIA driver

    def load_datasets(self, cfg, preprocess=False):
        cfg.device_map = None  # before the model is loaded

    def get_training_args(self, cfg):
        return {"use_cpu": True}
