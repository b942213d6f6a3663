// Streams a chat answer from a SageMaker endpoint with the AWS SDK for JavaScript.
//
// usage: npm ci && node stream.mjs ENDPOINT QUESTION [ROLE_ARN]
// For `tailrace serve`, set AWS_ENDPOINT_URL=http://127.0.0.1:8080.

import { InvokeEndpointWithResponseStreamCommand, SageMakerRuntimeClient } from "@aws-sdk/client-sagemaker-runtime";
import { fromTemporaryCredentials } from "@aws-sdk/credential-providers";

// Iterate `Body` itself, and take each part's `Bytes`. The stream inside it holds AWS's binary frames:
// read as text, their headers and checksums show up as garbage between the words.
async function* lines(body) {
  const decoder = new TextDecoder();
  let pending = "";
  for await (const event of body) {
    // `stream: true` keeps a character that is cut between two parts.
    const whole = (pending + decoder.decode(event.PayloadPart?.Bytes, { stream: true })).split("\n");
    pending = whole.pop();
    yield* whole;
  }
  yield pending + decoder.decode();
}

const [endpoint, question, roleArn] = process.argv.slice(2);
// A provider, unlike credentials that were fetched once, renews them when they expire.
const credentials = roleArn && fromTemporaryCredentials({ params: { RoleArn: roleArn } });
const reply = await new SageMakerRuntimeClient({ credentials }).send(
  new InvokeEndpointWithResponseStreamCommand({
    EndpointName: endpoint,
    ContentType: "application/json",
    Body: JSON.stringify({ messages: [{ role: "user", content: question }], temperature: 0, stream: true }),
  }),
);

let hasEnded = false;
for await (const line of lines(reply.Body)) {
  const data = line.replace(/^data:/, "").trim();
  const record = data.startsWith("{") ? JSON.parse(data) : {};
  if (record.error) throw new Error(`the endpoint failed: ${JSON.stringify(record.error)}`);
  for (const choice of record.choices ?? []) {
    process.stdout.write(choice.delta.content ?? "");
    hasEnded ||= Boolean(choice.finish_reason);
  }
}
console.log();
if (!hasEnded) throw new Error("the answer was cut off");
