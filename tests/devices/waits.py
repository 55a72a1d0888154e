"""The only places where our code may wait for a device, by module and function, and why."""

WAITS = {
    "_models.program.frames.start": "a batch reads its lengths, from which all sizes follow",
    "_models.fallback.evidence": "reading code, which a later batch of that width need not",
    "_models.fallback.shapes": "the same",
    "_models.fallback.samples": "the same",
    "_backends.torch.lookups": "the same",
    "_backends.torch.reading": "the same",
    "_models.streaming.windows._steps_cut": "planning",
    "_models.copies": "copying an optimizer",
    "_models.plan.second_axis": "samples with a second axis that varies",
    "_models.training.inputs.has_second_padding": "the same",
    "_models.fallback.parts.leaves_out_steps": "a mask that the user's code makes of the data",
    "_models.keras_versions": "once in a process",
    "_models.rules.recurrent.on_cudnn.has_passed": "once in a process",
    "_primitives.attention.variable.has_passed": "once in a process",
    "_primitives.attention._as_padded": "`sequence_attention` without `longest`",
    "_core.sizes": "an op without `size`",
    "layers._sequences._is_mask_over_last": "numbers whose shape suits lengths and a mask",
    "_audit": "it compares on the host",
    "_predict": "its results are NumPy arrays",
    "data": "the same",
}
