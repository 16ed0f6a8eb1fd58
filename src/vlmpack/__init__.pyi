# The public names. Type checkers read this file, and so does __init__.py.

from .audit.recorder import Recorder as Recorder
from .audit.verdict import Audit as Audit, audit_logs as audit_logs
from .batch import Batch as Batch
from .data.dataset import Dataset as Dataset
from .data.load import load as load
from .data.mixture import mix as mix
from .errors import (
    BadRecordError as BadRecordError,
    DataError as DataError,
    RankMismatchError as RankMismatchError,
    ResumeError as ResumeError,
    SettingsError as SettingsError,
    UnsupportedModelError as UnsupportedModelError,
    VlmpackError as VlmpackError,
    VlmpackWarning as VlmpackWarning,
)
from .integrations.accelerated import AcceleratedLoader as AcceleratedLoader
from .integrations.evaluation.generation import Answer as Answer, generate as generate
from .integrations.evaluation.losses import (
    Losses as Losses,
    LossLog as LossLog,
    eval_losses as eval_losses,
)
from .integrations.evaluation.prompts import PromptLoader as PromptLoader, Prompts as Prompts
from .integrations.hf_trainer.dpo import DPOTrainer as DPOTrainer
from .integrations.hf_trainer.grpo import GRPOTrainer as GRPOTrainer, RLOOTrainer as RLOOTrainer
from .integrations.hf_trainer.mixin import PackingMixin as PackingMixin
from .integrations.hf_trainer.sft import SFTTrainer as SFTTrainer
from .integrations.hf_trainer.trainer import Trainer as Trainer
from .integrations.loss import (
    eval_loss as eval_loss,
    mean_loss as mean_loss,
    scale_loss as scale_loss,
)
from .integrations.mmdp.collator import PackedCollator as PackedCollator
from .integrations.mmdp.constant_length import ConstantLengthDataset as ConstantLengthDataset
from .integrations.schedule import count_steps as count_steps
from .integrations.token_losses import (
    pair_logprobs as pair_logprobs,
    sample_losses as sample_losses,
)
from .loading.indexed.loader import Loader as Loader
from .loading.stream.stream import Stream as Stream, stream as stream
from .models import (
    Family as Family,
    FixedImageProcessor as FixedImageProcessor,
    ImageLayout as ImageLayout,
    NanoVLMProcessor as NanoVLMProcessor,
    Picture as Picture,
    ProcessorFamily as ProcessorFamily,
    TiledFamily as TiledFamily,
    family_for as family_for,
    register_family as register_family,
)
from .models.attention.packed import use_packed_attention as use_packed_attention
from .models.towers import hold_outputs as hold_outputs
from .notices import Notice as Notice
from .planning import CostWeights as CostWeights, pack as pack
from .rollouts.generation import generate_shared as generate_shared
from .rollouts.logprobs import token_logprobs as token_logprobs
from .rollouts.packing import RolloutBatches as RolloutBatches, pack_rollouts as pack_rollouts
from .rollouts.rollout import Rollout as Rollout
from .sample import (
    AudioRef as AudioRef,
    ImageRef as ImageRef,
    Sample as Sample,
    ToolCall as ToolCall,
    Turn as Turn,
    VideoRef as VideoRef,
)
from .sizing.fit import Fit as Fit, fit as fit
from .sizing.forecast import Forecast as Forecast
from .sizing.of_loader import forecast as forecast
from .skipped import Skipped as Skipped
from .verification import Verification as Verification, verify as verify

__version__: str
