// The chat: its state, and what each control does to it.

import { baseUrl, hasKey, listModels, streamChat } from "./api.js";
import { byId, codeBlock, element, quietButton } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";
import { loadChat, saveChat } from "./storage.js";
import { AnswerView, questionView } from "./turns.js";

const NUMBERS = ["temperature", "top_p", "top_k", "max_tokens", "seed"];
const MAX_PICTURE_MIB = 32;
const LOADING_PAUSE_MS = 1000;
const REDRAW_MS = 50;
// A reader who has scrolled further than this from the end is left there.
const FOLLOW_PIXELS = 80;

const settings = byId("settings");
const message = byId("message");
const scroller = byId("scroller");

let turns = [];
let models = [];
let preferredModel = "";
// Those that go with the next question, as data: URLs.
let pictures = [];
// It stops the answer that is being written, if one is.
let writing = null;

const notify = (text) => byId("notice").replaceChildren(text);
const chosenModel = () => models.find((model) => model.id === byId("model").value);
const readsPictures = () => chosenModel()?.capabilities.includes("images") ?? false;

function save() {
  const chat = { turns, model: preferredModel, settings: Object.fromEntries(new FormData(settings)) };
  saveChat(chat).catch(() => notify("This browser cannot keep the chat, so a reload will lose it."));
}

// The request

function toMessage({ role, text, pictures, reasoning }) {
  if (!pictures?.length) return { role, content: text, ...(reasoning ? { reasoning } : {}) };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text }] };
}

function requestFor(history) {
  const given = Object.fromEntries(new FormData(settings));
  const system = given.system.trim() ? [{ role: "system", content: given.system }] : [];
  const said = history.filter((turn) => turn.role === "user" || turn.text);
  const request = { model: byId("model").value, messages: [...system, ...said.map(toMessage)] };
  for (const name of NUMBERS.filter((it) => given[it] !== "")) request[name] = Number(given[name]);
  if (given.reasoning_effort) request.reasoning_effort = given.reasoning_effort;
  return request;
}

// It is the question that is being typed, or else the last one that was asked.
function showCode() {
  const draft = { role: "user", text: message.value || "Hello!", pictures };
  const history = message.value || turns.length === 0 ? [...turns, draft] : turns.slice(0, -1);
  const parts = [baseUrl, requestFor(history), hasKey()];
  byId("snippets").replaceChildren(codeBlock("curl", asCurl(...parts)), codeBlock("Python", asPython(...parts)));
  byId("code-dialog").showModal();
}

// Answers

function showTurns() {
  const view = (turn) => {
    if (turn.role === "user") return questionView(turn);
    const answer = new AnswerView(turn);
    answer.showWhole(turn === turns.at(-1) ? retry : null);
    return answer.node;
  };
  byId("turns").replaceChildren(...turns.map(view));
  byId("greeting").hidden = turns.length > 0;
  scroller.scrollTop = scroller.scrollHeight;
}

function following(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

async function receive(request, answer, signal, onProgress) {
  const began = performance.now();
  let first = null;
  let numChunks = 0;
  for await (const { choices, usage } of streamChat(request, signal)) {
    const { delta, finish_reason: reason } = choices[0] ?? {};
    if (delta?.content || delta?.reasoning) {
      const now = performance.now();
      first ??= now;
      numChunks += 1;
      answer.text += delta.content ?? "";
      answer.reasoning += delta.reasoning ?? "";
      // An answer that is stopped never gets its count, so its chunks stand in until then.
      answer.speed = { tokens: numChunks, firstMs: first - began, restMs: now - first };
      onProgress();
    }
    if (reason) answer.ending = reason === "length" ? "Cut off at the limit" : "";
    if (usage?.completion_tokens && answer.speed) answer.speed.tokens = usage.completion_tokens;
  }
}

async function answerLastQuestion() {
  const request = requestFor(turns);
  // A reload finds it so, unless it has ended by then.
  const answer = { role: "assistant", model: request.model, text: "", reasoning: "", ending: "Stopped" };
  const view = new AnswerView(answer);
  showTurns();
  turns.push(answer);
  save();
  writing = new AbortController();
  byId("send").textContent = "Stop";
  following(() => {
    byId("turns").append(view.node);
    view.showProgress();
  });

  let redraw = null;
  const draw = () => {
    redraw = null;
    following(() => view.showProgress());
  };
  try {
    await receive(request, answer, writing.signal, () => {
      redraw ??= setTimeout(draw, REDRAW_MS);
    });
  } catch (error) {
    if (!writing.signal.aborted) Object.assign(answer, { error: error.message, ending: "" });
  }
  clearTimeout(redraw);
  writing = null;
  byId("send").textContent = "Send";
  following(() => view.showWhole(retry));
  byId("announcer").textContent = answer.text;
  save();
}

async function isReady() {
  if (!settings.checkValidity()) {
    showSettings(true);
    return settings.reportValidity();
  }
  if (!chosenModel()) await loadModels();
  return !writing && chosenModel() !== undefined;
}

async function send() {
  if ((!message.value.trim() && pictures.length === 0) || !(await isReady())) return;
  notify("");
  // A question that got only an error would fail every later request too.
  if (turns.at(-1)?.error && !turns.at(-1).text) turns.splice(-2);
  turns.push({ role: "user", text: message.value, pictures });
  pictures = [];
  message.value = "";
  showAttachments();
  fitMessage();
  await answerLastQuestion();
}

async function retry() {
  if (!(await isReady())) return;
  turns.pop();
  message.focus();
  await answerLastQuestion();
}

function startAfresh() {
  writing?.abort();
  turns = [];
  notify("");
  showTurns();
  save();
  message.focus();
}

// Pictures

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

function problemWith(file) {
  if (!readsPictures()) return "This model reads no pictures.";
  if (!byId("files").accept.split(",").includes(file.type)) return `${file.name} is no PNG, JPEG, WebP or GIF file.`;
  return file.size > MAX_PICTURE_MIB * 2 ** 20 ? `${file.name} is over ${MAX_PICTURE_MIB} MiB; scale it down.` : "";
}

async function attach(files) {
  notify(files.map(problemWith).find(Boolean) ?? "");
  pictures.push(...(await Promise.all(files.filter((file) => !problemWith(file)).map(dataUrlOf))));
  showAttachments();
}

function showAttachments() {
  const item = (src, index) => {
    const remove = quietButton("Remove", () => {
      pictures.splice(index, 1);
      showAttachments();
      message.focus();
    });
    return element("li", {}, element("img", { src, alt: `Picture ${index + 1}` }), remove);
  };
  byId("attachments").replaceChildren(...pictures.map(item));
}

// Pasted and dropped files. Without any, the event does what it always does.
function takeFiles(event) {
  const files = [...(event.clipboardData ?? event.dataTransfer).files];
  // An office program copies a picture of its text along with the text.
  if (files.length === 0 || event.clipboardData?.getData("text/plain")) return;
  event.preventDefault();
  attach(files);
}

// The other controls

async function loadModels() {
  try {
    models = (await listModels()).filter((model) => model.capabilities.includes("chat"));
  } catch (error) {
    if (error.status === 503) setTimeout(loadModels, LOADING_PAUSE_MS);
    return notify(`Not ready: ${error.message}`);
  }
  const option = ({ id, parent }) =>
    element("option", { value: id, selected: id === preferredModel }, parent ? `${id} (adapter)` : id);
  byId("model").replaceChildren(...models.map(option));
  byId("attach").hidden = !readsPictures();
  notify(models.length > 0 ? "" : "No model here can chat. Serve one that has a chat template.");
}

function showSettings(isOpen) {
  settings.classList.toggle("open", isOpen);
  byId("show-settings").ariaExpanded = String(isOpen);
  if (isOpen) settings.elements.system.focus();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight + message.offsetHeight - message.clientHeight}px`;
}

function listen() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (writing) writing.abort();
    else send();
  };
  message.onkeydown = (event) => {
    // Enter also confirms a word in an input method.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape" && !document.querySelector("dialog[open]")) writing?.abort();
  };
  byId("model").onchange = () => {
    preferredModel = byId("model").value;
    byId("attach").hidden = !readsPictures();
    save();
  };
  byId("files").onchange = ({ target }) => {
    attach([...target.files]);
    target.value = "";
  };
  message.oninput = fitMessage;
  message.onpaste = takeFiles;
  document.ondrop = takeFiles;
  document.ondragover = (event) => event.preventDefault();
  document.onvisibilitychange = () => writing && save();
  settings.onchange = save;
  byId("attach").onclick = () => byId("files").click();
  byId("new-chat").onclick = startAfresh;
  byId("show-code").onclick = showCode;
  byId("show-settings").onclick = () => showSettings(!settings.classList.contains("open"));
}

const kept = await loadChat().catch(() => null);
if (kept) {
  turns = kept.turns;
  preferredModel = kept.model;
  for (const [name, value] of Object.entries(kept.settings)) settings.elements[name].value = value;
}
showTurns();
listen();
await loadModels();
message.focus();
