"""Prints, as JSON, the texts that the SageMaker SDK's Predictor gets from a TGI endpoint, whole and streamed."""

import loopback  # noqa: F401

# isort: split
import json
import os
import sys

import sagemaker
from sagemaker.deserializers import JSONDeserializer
from sagemaker.iterators import LineIterator
from sagemaker.serializers import JSONSerializer

sagemaker.session.sts_regional_endpoint = lambda region: os.environ["AWS_ENDPOINT_URL"]
predictor = sagemaker.Predictor("any", serializer=JSONSerializer(), deserializer=JSONDeserializer())
body = {"inputs": sys.argv[1], "parameters": {"max_new_tokens": 12, "return_full_text": False}}
[whole] = predictor.predict(body)
lines = predictor.predict_stream(body | {"stream": True}, iterator=LineIterator)
streamed = "".join(json.loads(line[5:])["token"]["text"] for line in lines if line)
print(json.dumps([whole["generated_text"], streamed]))
