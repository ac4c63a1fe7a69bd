// Stored text only ever becomes a text node: nothing here parses HTML.

export function el(tag, fields, ...children) {
  const node = Object.assign(document.createElement(tag), fields);
  node.append(...children.flat().filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export const soft = (text) => el("span", { className: "soft" }, text);
export const bad = (text) => el("span", { className: "bad" }, text);
export const empty = (text) => el("p", { className: "soft" }, text);
export const firstLine = (text) => (text ?? "").split("\n")[0];
export const asText = (value, gap) => (typeof value === "string" ? value : JSON.stringify(value, null, gap));
export const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
export const count = (number) => (number ? number.toLocaleString("en") : "");
export const moment = (time) => new Date(time * 1000).toLocaleString("sv");

export function address(page, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));
  return given.size ? `${page}?${given}` : page;
}

export const link = (text, page, query) => el("a", { href: `#${address(page, query)}` }, text);
export const runLink = (id) => id && link(id, "run", { id });

const MOODS = {
  good: ["returned", "idle", "up"],
  busy: ["running", "starting", "restarting", "stopping"],
  bad: ["raised", "crashed", "failed", "killed", "deadlock"],
};
export const moodOf = (word) => Object.keys(MOODS).find((mood) => MOODS[mood].includes(word)) ?? "";
export const badge = (word) => el("span", { className: `badge ${moodOf(word)}` }, word);

export function seconds(amount) {
  if (amount === null || amount === undefined) return "";
  const units = [["d", 86400, 2], ["h", 3600, 2], ["min", 60, 2], ["s", 1, 1], ["ms", 1e-3, -Infinity]];
  const [unit, size] = units.find(([, size, least]) => amount >= size * least);
  const number = Math.max(amount, 0) / size;
  return `${number.toFixed(number >= 100 ? 0 : number >= 1 ? 1 : 2)} ${unit}`;
}

export function meter(spent, limit, show = (number) => number.toLocaleString("en")) {
  if (!limit) return [show(spent)];
  return [el("meter", { max: limit, high: 0.8 * limit, optimum: 0, value: spent }), `${show(spent)} of ${show(limit)}`];
}

// Each column is its title and a function of the row. A title may begin with > for numbers, or
// with * for the column that takes the spare width.
export function table(rows, columns, none) {
  if (!rows.length) return empty(none);
  const kind = (title) => ({ className: { ">": "number", "*": "wide" }[title[0]] ?? "" });
  const titles = columns.map(([title]) => el("th", kind(title), title.replace(/^[>*]/, "")));
  const lines = rows.map((row) => el("tr", {}, columns.map(([title, cell]) => el("td", kind(title), cell(row)))));
  return el("table", {}, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, lines));
}

export function field(label, name, value, more = {}) {
  return el("label", {}, `${label} `, el("input", { type: "text", name, defaultValue: value ?? "", ...more }));
}

export function form(page, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = address(page, Object.fromEntries(new FormData(event.target)));
  }
  return el("form", { onsubmit }, ...children, el("button", {}, "Show"));
}
