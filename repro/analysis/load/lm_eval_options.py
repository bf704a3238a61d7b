"""What stock lm-eval's results say of the model and the options, without their secrets."""

import re
from collections.abc import Mapping
from typing import Any

from repro.analysis.load.lm_eval_files import as_number
from repro.runs.sealed import digest

_SECRET = re.compile(r"token|headers?|.*(hf_token|auth_token|access_token|api_?key|secret|password).*", re.I)
_PLAIN_ARGUMENTS = ("pretrained", "model", "revision", "peft", "delta", "tokenizer", "dtype", "quantization")
_OF_THE_JOB = re.compile(r".*(batch_size|device|parallel|memory|concurrent|retries|timeout|cache_dir).*")


def _model_arguments(results: Mapping[str, Any]) -> dict[str, Any]:
    """lm-eval stores them whole, keys and all. Any other text, such as an address, may hold one too."""
    arguments = results.get("config", {}).get("model_args") or {}
    if isinstance(arguments, str):
        arguments = dict(each.strip().partition("=")[::2] for each in arguments.split(","))
    return {
        key: value
        if key in _PLAIN_ARGUMENTS or isinstance(as_number(value), int | float)
        else f"hidden {digest(value)}"
        for key, value in arguments.items()
        if not _SECRET.fullmatch(key)
    }


def model_facts(results: Mapping[str, Any]) -> dict[str, str]:
    """lm-eval records what it was asked to load. It keeps no digest of that, nor how it was quantized."""
    arguments = _model_arguments(results)
    name = "@".join(str(part) for part in (results.get("model_name"), arguments.get("revision")) if part)
    asked = [f"{key}={arguments[key]}" for key in sorted(arguments) if re.match("quantiz|load_in_", key)]
    facts = {"model": name, "forward": "unknown" + (f" (loaded with {', '.join(asked)})" if asked else "")}
    if loaded := sorted((key, str(each)) for key, each in arguments.items() if not _OF_THE_JOB.match(key)):
        facts["weights"] = digest(loaded)
    return facts


def command_options(results: Mapping[str, Any]) -> dict[str, Any]:
    """lm-eval's options."""
    templates = {key: results.get(key) for key in ("chat_template_sha", "system_instruction_sha")}
    return results.get("config", {}) | {"model_args": _model_arguments(results)} | templates
