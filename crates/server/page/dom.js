// Builds elements. A string only ever becomes a text node, so nothing that a model writes can be markup.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  // One by one, since a long list would be too many arguments for one call.
  for (const child of children.flat()) node.append(child);
  return node;
}

export function quietButton(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, label);
}

export function copyButton(text) {
  const button = quietButton("Copy", async () => {
    await copy(text(), button);
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), COPIED_MS);
  });
  return button;
}

// A page that came over plain HTTP from another machine has no clipboard API, and must copy a selection.
async function copy(text, button) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const holder = element("textarea", { className: "unseen", value: text });
  button.after(holder);
  holder.select();
  document.execCommand("copy");
  holder.remove();
  button.focus();
}

export function codeBlock(caption, code) {
  const head = element(
    "figcaption",
    {},
    element("span", {}, caption),
    copyButton(() => code),
  );
  return element("figure", {}, head, element("pre", { tabIndex: 0 }, element("code", {}, code)));
}
