"""Reads the config of an `hf:` target, and says which parts of it the model that we build leaves out."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator
from typing import Any

from jitcount.errors import BadValueError, check_name

# These say where the files are. All other keywords change the config.
_PLACE_KEYWORDS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download")
_DTYPE_KEYWORDS = ("dtype", "torch_dtype")  # transformers applies them, yet lists them as unused
_QUANTIZATION_FIELDS = ("quantization_config", "compression_config", "quantization")
_PREDICTION_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


class Checkpoint:
    """A folder or a repository, with its config as the keywords change it."""

    def __init__(self, transformers: Any, name: str, keywords: dict[str, Any]) -> None:
        if "trust_remote_code" in keywords:
            raise BadValueError("hf: never runs remote code; load such a model in a factory of your own")
        self._transformers = transformers
        self.notes: list[str] = []
        self.gaps: list[str] = []  # what makes the numbers wrong
        self._name, self._place = _locate(name)
        self._place |= {key: keywords[key] for key in _PLACE_KEYWORDS if key in keywords}
        self.config = self._read_config(
            {key: keywords[key] for key in keywords if key not in _PLACE_KEYWORDS}
        )

    def build(self, pretrained: bool) -> Any:
        """The model. `notes` and `gaps` are complete after this."""
        model_class = self._model_class()
        if pretrained:
            model = model_class.from_pretrained(
                self._name, config=self.config, trust_remote_code=False, **self._place
            )
        elif model_class is self._transformers.AutoModel:
            model = model_class.from_config(self.config, trust_remote_code=False)
        else:
            model = model_class._from_config(self.config)
        for config in _with_parts(self.config):
            self._check_fields(config, model)
        self._check_adapter(model)
        return model

    def _read_config(self, changes: dict[str, Any]) -> Any:
        def read(**keywords: Any) -> Any:
            return self._transformers.AutoConfig.from_pretrained(
                self._name, trust_remote_code=False, return_unused_kwargs=True, **self._place, **keywords
            )

        original, _ = read()
        if not changes:
            return original
        config, unused = read(**changes)
        for name, value in changes.items():
            if name in unused and name not in _DTYPE_KEYWORDS:
                _refuse_field(original, name)
            part = getattr(original, name, None) if name in original.sub_configs else None
            if part is not None and isinstance(value, dict):
                for field in value:
                    if not hasattr(part, field):
                        _refuse_field(part, field)
            if name in vars(original) and not _is_declared(original, name):
                self.notes.append(
                    f"--model-arg {name} may have had no effect: it is no field of {type(config).__name__}."
                )
        return config

    def _model_class(self) -> Any:
        transformers, names = self._transformers, self.config.architectures or []
        if isinstance(names, str):
            names = [names]
        if not names:
            self.notes.append("The config names no architecture, so the model was built without a head.")
            return transformers.AutoModel
        if len(names) > 1:
            self.notes.append(f"The config names several architectures, and {names[0]} is the first.")
        found = getattr(transformers, names[0], None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        nearest = difflib.get_close_matches(names[0], dir(transformers), n=1) or ["CLASS"]
        self.gaps.append(
            f"transformers has no class {names[0]}, so the model was built without its head "
            f"(try --model-arg architectures={nearest[0]})"
        )
        return transformers.AutoModel

    def _check_fields(self, config: Any, model: Any) -> None:
        for field in _QUANTIZATION_FIELDS:
            if getattr(config, field, None) and getattr(model, "hf_quantizer", None) is None:
                self.gaps.append(
                    f"the config's {field} was not applied, so bytes and kernels are those of unquantized "
                    f"weights (--model-arg {field}=None asks for those)"
                )
        if getattr(config, "pruned_heads", None) and not hasattr(model, "prune_heads"):
            self.gaps.append("the config's pruned_heads was not applied, so all heads were counted")
        if getattr(config, "auto_map", None):
            self.notes.append(
                "The config's auto_map names remote code, which was not run. "
                f"This is transformers' own {type(model).__name__}, whose cost may differ."
            )
        for field in _PREDICTION_FIELDS:
            if getattr(config, field, None):
                self.notes.append(
                    f"The config has {field}, but no layer that predicts further tokens was run."
                )

    def _check_adapter(self, model: Any) -> None:
        has_adapter = self._transformers.utils.find_adapter_config_file(self._name, **self._place) is not None
        if has_adapter and not getattr(model, "_hf_peft_config_loaded", False):
            self.gaps.append("the adapter in adapter_config.json was not loaded, so this is the base model")


def _locate(name: str) -> tuple[str, dict[str, Any]]:
    """A repository's name has two parts at most, and the rest is a folder in it."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return path, {}
    if name.startswith(("~", ".")) or os.path.isabs(name):
        raise BadValueError(f"there is no folder {path}")
    parts = name.strip("/").split("/")
    repository, subfolder = "/".join(parts[:2]), "/".join(parts[2:])
    return repository, {"subfolder": subfolder} if subfolder else {}


def _with_parts(config: Any) -> Iterator[Any]:
    """The config, and those of its parts, such as a vision tower."""
    yield config
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            yield from _with_parts(part)


def _is_declared(config: Any, name: str) -> bool:
    """A config also keeps whatever else its file holds."""
    if name in (*_QUANTIZATION_FIELDS, "pruned_heads", "auto_map"):
        return True
    return any(
        name in vars(kind) or name in getattr(kind, "__annotations__", ()) for kind in type(config).__mro__
    )


def _refuse_field(config: Any, name: str) -> None:
    for part in config.sub_configs:
        if hasattr(getattr(config, part, None), name):
            raise BadValueError(f"{name} is a field of {part}; give --model-arg \"{part}={{'{name}': ...}}\"")
    fields = {*config.to_dict(), *config.attribute_map} - {name}
    check_name(f"--model-arg for {type(config).__name__}:", name, sorted(fields))
