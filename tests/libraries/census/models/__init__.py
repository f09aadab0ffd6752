"""Every model of the census. A library is imported only when one of its models is built."""

from census.models import classification, dense_detection, detection, formers, nlp, ocr, science, segmentation

MODELS = {
    model.name: model
    for module in (formers, nlp, classification, detection, dense_detection, segmentation, science, ocr)
    for model in module.MODELS
}

# Cheap and varied, for every change.
DOZEN = ("llama", "qwen3-moe", "llama-lora", "bert", "t5", "vit", "pp-lcnet", "pp-yoloe-plus", "segformer", "pinn")
DOZEN += ("db", "ctc-attention")
