"""The real models that benchmarks and tests share, built without downloads."""

import torch

TIMM_MODELS = """
    resnet50 vit_base_patch16_224 swin_tiny_patch4_window7_224 convnext_tiny efficientnet_b0
    maxvit_tiny_tf_224 mobilenetv3_large_100 regnety_008 deit_tiny_distilled_patch16_224 mixer_s16_224
    levit_128s coat_lite_tiny xcit_nano_12_p16_224 beit_base_patch16_224 eva02_tiny_patch14_224 nfnet_l0
    poolformer_s12 mobilevit_xxs halonet26t efficientvit_b0 resnest14d volo_d1_224
""".split()

# Small shapes of each architecture: the kernels are those of the full-size models.
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 500}
_ATTENTION = {**_SMALL, "num_attention_heads": 4, "intermediate_size": 160}
_TRANSFORMERS = {
    "bert": ("BertForMaskedLM", _ATTENTION),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 500}),
    "llama": ("LlamaForCausalLM", {**_ATTENTION, "num_key_value_heads": 2}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 64, "d_ff": 160, "d_kv": 16, "num_layers": 2}),
    "mixtral": ("MixtralForCausalLM", {**_ATTENTION, "num_key_value_heads": 2, "num_local_experts": 4}),
    "mamba": ("MambaForCausalLM", _SMALL),
    "whisper": ("WhisperForConditionalGeneration", {"d_model": 96, "encoder_layers": 2, "decoder_layers": 2}),
}
OTHER_MODELS = [*_TRANSFORMERS, "unet"]

LLAMA_3_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def first_output(model, inputs):
    """Calls one of these models, and returns its main result."""
    if isinstance(inputs, dict):
        return model(**inputs)[0]
    return model(inputs)


def transformer(class_name, **config):
    import transformers

    kind = getattr(transformers, class_name)
    return kind(kind.config_class(**config)).eval()


def llama_70b():
    with torch.device("meta"):
        model = transformer("LlamaForCausalLM", **LLAMA_3_70B)
    return model, {"input_ids": torch.zeros(1, 4096, dtype=torch.long)}


def timm_model(name, batch=1):
    import timm

    model = timm.create_model(name).eval()
    return model, torch.rand(batch, *model.pretrained_cfg["input_size"])


def torchvision_model(name, batch=1, side=224):
    import torchvision

    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if name.startswith("vit"):
        options = {"image_size": side}
    return torchvision.models.get_model(name, **options).eval(), torch.rand(batch, 3, side, side)


def other_model(name):
    torch.manual_seed(0)
    if name == "unet":
        from diffusers import UNet2DConditionModel

        model = UNet2DConditionModel(
            block_out_channels=(32, 64),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
        )
        return model.eval(), (torch.rand(1, 4, 16, 16), 10, torch.rand(1, 7, 32))
    class_name, config = _TRANSFORMERS[name]
    tokens = torch.randint(500, (2, 12))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs["attention_mask"][1, 9:] = 0
    if name == "whisper":
        inputs = {"input_features": torch.rand(2, 80, 3000)}
    if name in ("t5", "whisper"):
        inputs["decoder_input_ids"] = tokens[:, :5]
    return transformer(class_name, **config), inputs


def spiking_resnet(sew=False, steps=4, batch=2, side=224, step_mode="m"):
    """A ResNet-18 of IF neurons whose batch norms have seen the input, so that every layer fires."""
    from spikingjelly.activation_based import functional, neuron
    from spikingjelly.activation_based.model import sew_resnet, spiking_resnet

    torch.manual_seed(0)
    if sew:
        model = sew_resnet.sew_resnet18(spiking_neuron=neuron.IFNode, cnf="ADD")
    else:
        model = spiking_resnet.spiking_resnet18(spiking_neuron=neuron.IFNode)
    functional.set_step_mode(model, step_mode)
    inputs = torch.rand(*([steps] if step_mode == "m" else []), batch, 3, side, side)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(inputs)
    functional.reset_net(model)
    return model.eval(), inputs
