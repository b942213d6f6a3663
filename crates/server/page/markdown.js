// Renders the Markdown that models write: headings, lists, quotes, code, tables, emphasis and links.
//
// HTML stays text, and a picture becomes a link to it. An unfinished construct is shown as far as it has come.

import { codeBlock, element } from "./dom.js";

// Anything nested deeper stays text.
const MAX_DEPTH = 10;
// Further cells of a table's row are dropped. Without a limit, a wide head would multiply every short row.
const MAX_COLUMNS = 64;

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6})\s(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^:?-+:?$/;

// Each span's length is bounded, so that a mark which is never closed costs no search to the end of the text.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^\]]{0,500})\]\((?<href>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<url>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)\]'"*])/,
    /\*\*(?<strong>\S.{0,2000}?)(?<=\S)\*\*(?!\*)/,
    /(?<![\p{L}\d_])__(?<strongToo>\S.{0,2000}?)(?<=\S)__(?![\p{L}\d_(])/u,
    /~~(?<del>\S.{0,2000}?)~~/,
    /(?<![\p{L}\d*])\*(?<em>[^\s*].{0,2000}?)(?<=[^\s*])\*(?![\p{L}\d*])/u,
    /(?<![\p{L}\d_])_(?<emToo>[^\s_].{0,2000}?)(?<=\S)_(?![\p{L}\d_])/u,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gsu",
);

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  while (at < lines.length) {
    if (isBlank(lines[at])) {
      at += 1;
      continue;
    }
    const [node, end] = (readerAt(lines, at) ?? readParagraph)(lines, at, depth);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

// A reader takes the lines and where its block starts, and returns the block and where it ends.
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return readQuote;
  if (ITEM.test(line)) return readList;
  const isTable = line.includes("|") && cells(lines[at + 1] ?? "").every((cell) => TABLE_RULE.test(cell));
  return isTable ? readTable : null;
}

const isBlank = (line) => line.trim() === "";
const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

// The index of the first line from `start` on that `belongs` rejects.
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

function readParagraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => !isBlank(line) && !readerAt(lines, index));
  return [element("p", {}, spans(lines.slice(at, end).join("\n"))), end];
}

function readCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => outdent(line, indent.length));
  return [codeBlock(language.trim(), code.join("\n")), end + 1];
}

// The page has the one `h1`.
function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [element(`h${Math.min(marks.length + 1, 6)}`, {}, spans(text)), at + 1];
}

function readQuote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function readList(lines, start, depth) {
  const [, indent, firstMarker] = ITEM.exec(lines[start]);
  const isNumbered = (marker) => /\d/.test(marker);
  const list = isNumbered(firstMarker) ? element("ol", { start: Number.parseInt(firstMarker, 10) }) : element("ul");
  let at = start;
  while (at < lines.length) {
    const item = RULE.test(lines[at]) ? null : ITEM.exec(lines[at]);
    if (!item || isNumbered(item[2]) !== isNumbered(firstMarker)) break;
    // Models indent what belongs to an item by any amount.
    const end = endOf(lines, at + 1, (line) => isBlank(line) || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => outdent(line, item[0].length));
    list.append(element("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [list, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/\|$/, "");
  return inner.split(/(?<!\\)\|/, MAX_COLUMNS).map((cell) => cell.trim());
}

function readTable(lines, at) {
  const alignment = (rule) => (rule.endsWith(":") ? (rule.startsWith(":") ? "center" : "right") : "left");
  const alignments = cells(lines[at + 1]).map(alignment);
  const row = (tag, line) => {
    const texts = cells(line);
    const cell = (className, column) => element(tag, { className }, spans(texts[column] ?? ""));
    return element("tr", {}, alignments.map(cell));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  const table = element("table", {}, element("thead", {}, row("th", lines[at])), element("tbody", {}, body));
  return [element("div", { className: "table", tabIndex: 0 }, table), end];
}

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, href, url, strong, strongToo, del, em, emToo } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (url) return link(url, url);
  if (href) return /^(https?:\/\/|mailto:)/i.test(href) ? link(href, label || href) : match[0];
  const tag = del ? "del" : (em ?? emToo) ? "em" : "strong";
  return element(tag, {}, spans(strong ?? strongToo ?? del ?? em ?? emToo, depth));
}

// Its title shows where it leads, whatever its label says.
function link(href, label) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
