# The public names. Type checkers read this file, and so does __init__.py.

from vlmpack.audit.recorder import Recorder as Recorder
from vlmpack.audit.verdict import Audit as Audit, audit_logs as audit_logs
from vlmpack.batch import Batch as Batch
from vlmpack.data.dataset import Dataset as Dataset
from vlmpack.data.load import load as load
from vlmpack.data.mixture import mix as mix
from vlmpack.errors import (
    BadRecordError as BadRecordError,
    DataError as DataError,
    RankMismatchError as RankMismatchError,
    ResumeError as ResumeError,
    SettingsError as SettingsError,
    UnsupportedModelError as UnsupportedModelError,
    VlmpackError as VlmpackError,
    VlmpackWarning as VlmpackWarning,
)
from vlmpack.integrations.accelerated import AcceleratedLoader as AcceleratedLoader
from vlmpack.integrations.evaluation.generation import Answer as Answer, generate as generate
from vlmpack.integrations.evaluation.losses import (
    Losses as Losses,
    LossLog as LossLog,
    eval_losses as eval_losses,
)
from vlmpack.integrations.evaluation.prompts import PromptLoader as PromptLoader, Prompts as Prompts
from vlmpack.integrations.hf_trainer.dpo import DPOTrainer as DPOTrainer
from vlmpack.integrations.hf_trainer.mixin import PackingMixin as PackingMixin
from vlmpack.integrations.hf_trainer.sft import SFTTrainer as SFTTrainer
from vlmpack.integrations.hf_trainer.trainer import Trainer as Trainer
from vlmpack.integrations.loss import (
    eval_loss as eval_loss,
    mean_loss as mean_loss,
    scale_loss as scale_loss,
)
from vlmpack.integrations.mmdp.collator import PackedCollator as PackedCollator
from vlmpack.integrations.mmdp.constant_length import ConstantLengthDataset as ConstantLengthDataset
from vlmpack.integrations.schedule import count_steps as count_steps
from vlmpack.integrations.token_losses import (
    pair_logprobs as pair_logprobs,
    sample_losses as sample_losses,
)
from vlmpack.loading.indexed.loader import Loader as Loader
from vlmpack.loading.stream.stream import Stream as Stream, stream as stream
from vlmpack.models import (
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
from vlmpack.models.attention.packed import use_packed_attention as use_packed_attention
from vlmpack.notices import Notice as Notice
from vlmpack.planning import CostWeights as CostWeights, pack as pack
from vlmpack.sample import (
    ImageRef as ImageRef,
    Sample as Sample,
    ToolCall as ToolCall,
    Turn as Turn,
    VideoRef as VideoRef,
)
from vlmpack.sizing.fit import Fit as Fit, fit as fit
from vlmpack.sizing.forecast import Forecast as Forecast
from vlmpack.sizing.of_loader import forecast as forecast
from vlmpack.skipped import Skipped as Skipped
from vlmpack.verification import Verification as Verification, verify as verify

__version__: str
