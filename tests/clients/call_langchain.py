"""Prints, as JSON, the texts that langchain-aws gets from an LMI endpoint, whole and streamed."""

import loopback  # noqa: F401

# isort: split
import json
import sys

from langchain_aws import SagemakerEndpoint
from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler


class Handler(LLMContentHandler):
    content_type = accepts = "application/json"

    def transform_input(self, prompt, model_kwargs):
        return json.dumps({"inputs": prompt, "parameters": model_kwargs}).encode()

    def transform_output(self, output):
        record = json.loads(output if isinstance(output, bytes) else output.read())
        return record["token"]["text"] if "token" in record else record["generated_text"]


model = SagemakerEndpoint(
    endpoint_name="any", region_name="us-east-1", content_handler=Handler(), model_kwargs={"max_new_tokens": 12}
)
print(json.dumps([model.invoke(sys.argv[1]), "".join(model.stream(sys.argv[1]))]))
