// Shows the turns of a chat.
//
// A question is {role: "user", text, pictures}. An answer is {role: "assistant", model, text, reasoning}, and once it
// is over it has a `speed`, an `error`, or an `ending` that says why it is not whole.

import { copyButton, element, quietButton } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

export function questionView({ text, pictures }) {
  const images = pictures.map((src) => element("img", { src, alt: "A picture that you sent" }));
  return element("article", { className: "user", ariaLabel: "You" }, images, text);
}

// Its parts stay in place while the answer grows, so that reasoning which was unfolded stays so.
export class AnswerView {
  constructor(answer) {
    this.answer = answer;
    this.summary = element("summary");
    this.thoughts = element("div");
    this.reasoning = element("details", { className: "reasoning" }, this.summary, this.thoughts);
    this.text = element("div", { className: "answer" });
    this.error = element("p", { role: "alert" });
    this.footer = element("footer");
    this.node = element("article", { ariaLabel: answer.model }, this.reasoning, this.text, this.error, this.footer);
  }

  showProgress() {
    const { text, reasoning } = this.answer;
    this.showText(text ? "Reasoning" : "Thinking…");
    this.node.ariaBusy = "true";
    this.footer.replaceChildren(text || reasoning ? "Writing…" : "Reading…");
  }

  // Only the last answer gets `onRetry`.
  showWhole(onRetry) {
    const { text, error, model, speed, ending } = this.answer;
    this.showText("Reasoning");
    this.node.ariaBusy = "false";
    this.error.textContent = error ? `Error: ${error}` : "";
    const facts = [ending, ...describeSpeed(speed), model].filter(Boolean).join(" · ");
    this.footer.replaceChildren(element("span", { className: "speed" }, facts));
    if (text) this.footer.append(copyButton(() => text));
    if (onRetry) this.footer.append(quietButton("Retry", onRetry));
  }

  showText(summary) {
    this.reasoning.hidden = !this.answer.reasoning;
    this.summary.textContent = summary;
    this.thoughts.textContent = this.answer.reasoning.trim();
    this.text.replaceChildren();
    for (const block of renderMarkdown(this.answer.text)) this.text.append(block);
  }
}

// The first token comes with the prompt, so the rate is that of the others.
function describeSpeed(speed) {
  if (!speed) return [];
  const { tokens, firstMs, restMs } = speed;
  return [
    `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    tokens > 1 && restMs > 0 && `${((1000 * (tokens - 1)) / restMs).toFixed(1)} tokens/s`,
    `first after ${(firstMs / 1000).toFixed(2)} s`,
  ];
}
