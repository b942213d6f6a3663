// Writes a request as a curl command and as a Python program. Neither holds the key itself.

// The `openai` package has no argument for these.
const EXTRA_FIELDS = ["top_k"];

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The body goes through standard input, since a picture is too long for an argument. No line of it can end the
// here-document, because JSON has no line ends inside its strings.
export function asCurl(baseUrl, request, needsKey) {
  const words = [
    `curl --no-buffer ${shellWord(`${baseUrl}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $TAILRACE_API_KEY"'] : []),
    "--data-binary @- <<'END'",
  ];
  return `${words.join(" \\\n  ")}\n${JSON.stringify({ ...request, stream: true }, null, 2)}\nEND`;
}

// A request has only strings, numbers, lists and objects, which JSON writes as Python does.
export function asPython(baseUrl, request, needsKey) {
  const literal = (value) => JSON.stringify(value, null, 4).replaceAll("\n", "\n    ");
  const entries = Object.entries(request);
  const extra = entries.filter(([name]) => EXTRA_FIELDS.includes(name));
  const named = entries.filter(([name]) => !EXTRA_FIELDS.includes(name));
  if (extra.length > 0) named.push(["extra_body", Object.fromEntries(extra)]);
  const key = needsKey ? 'os.environ["TAILRACE_API_KEY"]' : '"unused"';
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseUrl)}, api_key=${key})`,
    "stream = client.chat.completions.create(",
    ...named.map(([name, value]) => `    ${name}=${literal(value)},`),
    "    stream=True,",
    ")",
    "for chunk in stream:",
    '    print(chunk.choices[0].delta.content or "", end="", flush=True)',
  ].join("\n");
}
