// Calls the server's OpenAI routes, with the key that the user has given.

import { byId } from "./dom.js";

const KEY_ITEM = "tailrace-key";

// Relative to the page, so that it also works under a proxy's prefix.
export const baseUrl = new URL("../v1", import.meta.url).href;

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Says whether the user has given one.
function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-problem").textContent = hasKey() ? "That key is wrong." : "";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
      byId("key").value = "";
      resolve(dialog.returnValue !== "");
    };
  });
}

async function call(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
    const reply = await fetch(`${baseUrl}/${path}`, { ...options, headers }).catch(unreachable);
    if (reply.ok) return reply;
    if (reply.status === 401 && (await askForKey())) continue;
    // A proxy's error need not be JSON.
    const body = await reply.json().catch(() => null);
    throw new ApiError(body?.error?.message ?? `the server answered ${reply.status}`, reply.status);
  }
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new ApiError("the server cannot be reached; is it still running?");
}

export async function listModels() {
  return (await (await call("models")).json()).data;
}

// Yields each chunk of a streamed chat.
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const reply = await call("chat/completions", { method: "POST", body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new ApiError("the answer was cut off");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
