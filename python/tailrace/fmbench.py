"""A predictor for FMBench, for any TARGET. Its `inference_script` is a file with one line:

from tailrace.fmbench import create_predictor
"""

import math
import os
import re
import sys
import time
import warnings
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fmbench.scripts.fmbench_predictor import FMBenchPredictionResponse, FMBenchPredictor

from ._errors import Error
from ._model import Guards, load
from ._types import Controls

__all__ = ["create_predictor"]

_SPELLINGS = {"max_new_tokens": "max_tokens", "stop_sequences": "stop", "ignore_eos_token": "ignore_eos"}
# These shape a reply, which the predictor reads in any shape.
_WITHOUT_EFFECT = {"return_full_text", "details", "stream", "caching", "Accept", "Content-type"}


def _count_tokens(text: str) -> int:
    """With FMBench's tokenizer if FMBench is running: importing that module would call AWS."""
    utils = sys.modules.get("fmbench.utils")
    return int(utils.count_tokens(text)) if utils else math.ceil(len(text.split()) * 4 / 3)


class _Predictor(FMBenchPredictor):  # type: ignore[misc]
    def __init__(
        self, endpoint_name: str, inference_spec: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None
    ) -> None:
        spec, self._metadata = inference_spec or {}, metadata or {}
        self._name, self._parameters = endpoint_name, dict(spec.get("parameters") or {})
        is_bare_name = re.fullmatch("[A-Za-z0-9-]+", endpoint_name) and not os.path.exists(endpoint_name)
        self._target = f"sagemaker://{endpoint_name}" if is_bare_name else endpoint_name
        self._is_chat = self._metadata.get("use_messages_api_format") or spec.get("use_messages_api_format")
        self._is_streamed = bool(spec.get("stream"))

        controls = {_SPELLINGS.get(key, key): it for key, it in self._parameters.items() if key not in _WITHOUT_EFFECT}
        is_classifier = controls.pop("ContentType", None) == "application/x-text"
        options = {"remote_model": controls.pop("model", None), "dialect": "labels" if is_classifier else None}
        if (samples := controls.pop("do_sample", None)) is not None:
            controls["temperature"] = controls.get("temperature", 1.0) if samples else 0
        if others := sorted(controls.keys() - Controls.__annotations__.keys()):
            warnings.warn(f"these inference parameters are not sent: {', '.join(others)}", stacklevel=1)
        self._controls: dict[str, Any] = {key: it for key, it in controls.items() if key not in others}
        options |= {"no_stream": not self._is_streamed, "retries": 0} | (spec.get("tailrace") or {})
        self._model = load(self._target, options, None, Guards())

    def get_prediction(self, payload: Mapping[str, Any]) -> Any:
        text, began = payload["inputs"], time.perf_counter()
        fields: dict[str, Any] = dict.fromkeys(
            [
                "response_json",
                "latency",
                "completion_tokens",
                "time_to_first_token",
                "time_per_output_token",
                "time_to_last_token",
            ]
        )
        try:
            stream = self._model.stream(
                [{"role": "user", "content": text}] if self._is_chat else text, **self._controls
            )
            times = [time.perf_counter() - began for _ in stream]
        except Error as error:
            # An exception would end the whole run.
            print(f"{self._name}: {error}", file=sys.stderr)
        else:
            fields["latency"] = time.perf_counter() - began
        if fields["latency"] is None or not (answer := stream.answer):
            return FMBenchPredictionResponse(**fields, prompt_tokens=_count_tokens(text))
        tokens = _count_tokens(answer.text) if answer.completion_tokens is None else answer.completion_tokens
        fields.update(response_json={"generated_text": answer.text}, completion_tokens=tokens)
        if self._is_streamed and times:
            pace = (times[-1] - times[0]) / (tokens - 1) if len(times) > 1 and tokens > 1 else None
            fields.update(time_to_first_token=times[0], time_per_output_token=pace, time_to_last_token=times[-1])
        return FMBenchPredictionResponse(**fields, prompt_tokens=answer.prompt_tokens or _count_tokens(text))

    def calculate_cost(
        self,
        instance_type: str,
        count: int | None,
        pricing: Mapping[str, Any],
        seconds: float,
        prompt_tokens: int,
        output_tokens: int,
    ) -> float | None:
        prices = pricing["pricing"]
        if (hourly := (prices.get("instance_based") or {}).get(instance_type)) is not None:
            return float(hourly / 3600 * seconds * (count or 1))
        if each := (prices.get("token_based") or {}).get(instance_type):
            return (
                float(prompt_tokens * each["input-per-1k-tokens"] + output_tokens * each["output-per-1k-tokens"]) / 1000
            )
        return None

    def get_metrics(self, start_time: datetime, end_time: datetime, period: int = 60) -> Any:
        if self.platform_type != "sagemaker":
            return None
        from fmbench.scripts.sagemaker_metrics import get_endpoint_metrics

        variant = self._metadata.get("variant_name") or "AllTraffic"
        return get_endpoint_metrics(self._target.removeprefix("sagemaker://"), variant, start_time, end_time, period)

    def shutdown(self) -> None:
        """It deletes no endpoint, since it made none."""
        self._model.close()

    @property
    def endpoint_name(self) -> str:
        return self._name

    @property
    def inference_parameters(self) -> dict[str, Any]:
        return self._parameters

    @property
    def platform_type(self) -> str:
        return "sagemaker" if self._target.startswith("sagemaker://") else "external"


def create_predictor(
    endpoint_name: str, inference_spec: Mapping[str, Any] | None, metadata: Mapping[str, Any] | None = None
) -> Any:
    """`endpoint_name` is a TARGET, or a SageMaker endpoint's name. `inference_spec["tailrace"]` is for `open`."""
    return _Predictor(endpoint_name, inference_spec, metadata)
