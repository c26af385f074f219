"""The drop-in Auto classes, which load on an NPU or refuse."""

import loadstone

_NPUS = ("npu", "intel-npu", "ascend")


class AutoModel(loadstone.AutoModel):
    devices = _NPUS


class AutoModelForCausalLM(loadstone.AutoModelForCausalLM):
    devices = _NPUS


class AutoModelForSeq2SeqLM(loadstone.AutoModelForSeq2SeqLM):
    devices = _NPUS


class AutoModelForSpeechSeq2Seq(loadstone.AutoModelForSpeechSeq2Seq):
    devices = _NPUS


class AutoModelForSequenceClassification(loadstone.AutoModelForSequenceClassification):
    devices = _NPUS


class AutoModelForMaskedLM(loadstone.AutoModelForMaskedLM):
    devices = _NPUS


class AutoModelForQuestionAnswering(loadstone.AutoModelForQuestionAnswering):
    devices = _NPUS


class AutoModelForNextSentencePrediction(loadstone.AutoModelForNextSentencePrediction):
    devices = _NPUS


class AutoModelForMultipleChoice(loadstone.AutoModelForMultipleChoice):
    devices = _NPUS


class AutoModelForTokenClassification(loadstone.AutoModelForTokenClassification):
    devices = _NPUS
