// Prints the text that the JavaScript SDK gets from InvokeEndpoint. examples/stream.mjs makes the streaming call.
const { InvokeEndpointCommand, SageMakerRuntimeClient } = require("@aws-sdk/client-sagemaker-runtime");

const instance = { messages: [{ role: "user", content: process.argv[2] }], configuration: { maxTokens: 100 } };
const Body = JSON.stringify({ version: "1.0", instances: [instance] });
new SageMakerRuntimeClient()
  .send(new InvokeEndpointCommand({ EndpointName: "any", Body }))
  .then((reply) => console.log(reply.Body.transformToString()));
