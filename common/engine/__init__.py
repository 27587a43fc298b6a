"""The `_target_` names that configs use. Stored runs hold these names and their arguments, so neither may change."""

from ..utils.lazy import create_lazy_getattr

TARGETS = {
    "..bundle.metadata": ["trained_settings"],
    "..evaluation.cases": ["Cases"],
    "..evaluation.evaluator": ["CaseEvaluator"],
    "..evaluation.handlers": ["CaseDice", "LoadWeights", "WriteScores"],
    "..evaluation.inferer": ["SegmentInferer"],
    "..training.checkpoint": ["Checkpoint"],
    "..training.datasets": ["TrainingSet", "ValidationSet"],
    "..training.distillation": ["Distil", "load_teacher"],
    "..training.handlers": ["AddLoss", "CalibrateNorms", "GuardStep"],
    "..training.inferer": ["TrainingInferer"],
    "..training.initialization": ["parameter_groups", "start_network"],
    "..training.losses": ["CrossEntropy", "InstanceLoss", "SumLoss"],
    "..training.progress": ["Progress"],
    "..training.samplers": ["SeededSampler"],
    "..training.soap": ["Soap"],
    "..training.weight_averaging": ["AverageWeights"],
    "..transforms.augmentation": ["AugmentBatch"],
    "..transforms.monai_label": ["AnswerLabeld"],
    "..transforms.reading": ["ReadCased", "ReadImaged"],
    "..transforms.sampling": ["ShrinkPictured", "ToSamplesd"],
    "..transforms.saved_predictions": ["ReadPredictiond"],
    "..transforms.volume_augmentation": ["AugmentVolume"],
    "..transforms.writing": ["WriteMaskd", "list_images"],
    "..utils.distributed": ["join_ranks"],
    "..workflows.evaluation": ["run_evaluator"],
    "..workflows.options": ["check_options"],
    "..workflows.training": ["run_training"],
}

__getattr__ = create_lazy_getattr(__name__, TARGETS)
