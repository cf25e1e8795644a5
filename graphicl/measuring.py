"""The classes that an experiment uses to measure a model. See "Measuring with your own function" in the manual."""

from graphicl.execution.batch import Batch, CachedPrompts
from graphicl.execution.measurement import Measurement, Trial
from graphicl.execution.study import Study
from graphicl.models.info import ModelInfo
from graphicl.models.protocol import Prompt, Reading

__all__ = ["Batch", "CachedPrompts", "Measurement", "ModelInfo", "Prompt", "Reading", "Study", "Trial"]
