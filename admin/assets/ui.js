// Building blocks. Everything from the store reaches the page through h, as a text node.

export function h(tag, props, ...children) {
  const element = Object.assign(document.createElement(tag), props);
  element.append(...children.flat(2).filter((child) => child !== false && child != null));
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const div = (className, ...children) => h("div", { className }, ...children);
export const span = (className, ...children) => h("span", { className }, ...children);
export const soft = (text) => h("small", { className: "soft" }, text);
export const card = (title, ...children) =>
  h("section", { className: "card" }, typeof title === "string" ? h("h2", {}, title) : title, ...children);
export const tile = (label, value, note, tone = "") => div("card", soft(label), h("b", { className: tone }, value), soft(note));
export const facts = (pairs) => h("dl", {}, pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));

// Each column is [title, class, cell function].
export function table(columns, rows, whenEmpty) {
  if (rows.length === 0) return span("soft", whenEmpty);
  return div("scroll", h("table", {},
    h("thead", {}, h("tr", {}, columns.map(([title, className]) => h("th", { className }, title)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, columns.map(([, className, cell]) => h("td", { className }, cell(row))))))));
}

export const count = (n) => n.toLocaleString("en");
const compact = (n) => n.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(n, 1)) / 3));
  return `${Number((n / 1000 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function period(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "m"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(seconds / size < 10 ? 1 : 0))}${unit}`;
}

export function when(time) {
  if (!time) return "";
  const seconds = (new Date(time) - Date.now()) / 1000;
  return h("time", { dateTime: time, title: time }, seconds > 0 ? `in ${period(seconds)}` : `${period(-seconds)} ago`);
}

export const exactly = (time) => time && span("", `${new Date(time).toLocaleString()} `, soft(when(time)));

// text shows any bytes, and makes visible the characters that could hide or reorder others.
export function text(value) {
  if (value?.base64) return `(${bytes(atob(value.base64).length)} of binary data)`;
  return (value ?? "").replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export function bodyText(body) {
  if (body.base64) return hexDump(atob(body.base64));
  try {
    JSON.parse(body);
  } catch {
    return text(body);
  }
  return text(layOut(body));
}

// layOut indents JSON token by token. Parsing it and writing it again would round large numbers.
function layOut(json) {
  let depth = 0;
  const newLine = (change) => "\n" + "  ".repeat(Math.min(40, (depth += change)));
  return json.match(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g).map((token) => {
    if (token === "{" || token === "[") return token + newLine(1);
    if (token === "}" || token === "]") return newLine(-1) + token;
    return token === "," ? token + newLine(0) : token === ":" ? ": " : token;
  }).join("");
}

function hexDump(binary) {
  const hex = (n, width) => n.toString(16).padStart(width, "0");
  return binary.match(/[^]{1,16}/g).map((line, i) =>
    `${hex(i * 16, 6)}  ${[...line].map((c) => hex(c.charCodeAt(0), 2)).join(" ").padEnd(47)}  ${line.replace(/[^ -~]/g, ".")}`).join("\n");
}

// Each series is [label, colour, values], with the newest value last.
export function lineChart(series, points, spanLabel) {
  const top = Math.max(1, ...series.flatMap(([, , values]) => values));
  const line = ([, colour, values]) => svg("polyline", {
    class: colour,
    points: values.map((value, i) => `${points - values.length + i},${100 - (100 * value) / top}`).join(" "),
  });
  return [
    div("row between", soft(`${compact(top)}/s`),
      div("row", series.map(([label, colour, values]) => span(`pill ${colour}`, `${label} ${compact(values.at(-1) ?? 0)}`)))),
    svg("svg", { class: "plot", viewBox: `0 0 ${points - 1} 100`, preserveAspectRatio: "none", "aria-hidden": true }, ...series.map(line)),
    div("row between", soft(spanLabel), soft("now")),
  ];
}

// Each bar is [label, value].
export function barChart(bars) {
  const top = Math.max(1, ...bars.map(([, value]) => value));
  return div("bars", bars.map(([label, value]) => {
    const bar = div("bar");
    bar.style.height = `${(8 * value) / top}rem`;
    return h("div", { title: count(value) }, span("count", value ? compact(value) : ""), bar, span("soft", label));
  }));
}

// confirmed asks a question. If typed is given, the answer counts only once that has been typed.
export function confirmed(question, verb, typed) {
  const dialog = document.getElementById("confirm");
  const yes = h("button", { className: "red", disabled: Boolean(typed), onclick: () => dialog.close("yes") }, verb);
  dialog.replaceChildren(card(verb, span("", question),
    typed && h("label", { className: "row" }, `Type ${typed} to confirm`, h("input", { oninput: (e) => (yes.disabled = e.target.value.trim() !== typed) })),
    div("row", h("button", { onclick: () => dialog.close() }, "Back"), yes)));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}
