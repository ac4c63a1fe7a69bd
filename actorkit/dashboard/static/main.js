import { PAGES } from "./pages.js";
import { address, el, moment } from "./parts.js";

const REFRESH = 1000;
const STATES = {
  running: "is running",
  closed: "has ended",
  killed: "was killed, or died",
  silent: "has gone silent: it is dead, or its event loop is blocked",
};
const [main, problem, status] = ["main", "#problem", "#status"].map((it) => document.querySelector(it));
let shown = null;
let latest = 0;
let timer;

async function ask(question, query, expected = {}) {
  const response = await fetch(address(`api/${question}`, query)).catch(() => {
    throw new Error("The dashboard's server does not answer. What is shown may be out of date.");
  });
  const isJson = response.headers.get("Content-Type") === "application/json";
  const answer = isJson ? await response.json() : { error: await response.text() };
  if (!response.ok && !expected[response.status]) throw new Error(answer.error);
  if (answer.status) showStatus(answer.status);
  return answer;
}

function showStatus({ program, state, seen, lost }) {
  const when = !seen ? "; it keeps no trace" : state === "running" ? "" : `; last seen ${moment(seen)}`;
  status.textContent = `The program ${program ?? ""} ${STATES[state]}${when}${lost ? `; ${lost} spans were lost` : ""}`;
  status.className = state;
}

function purge(node) {
  node.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  node.replaceChildren();
}

function fill(node, { title, data, draw, half }) {
  const key = JSON.stringify([title, data]);
  const isInUse = node.contains(document.activeElement) && document.activeElement.matches("input");
  const isSelected = !getSelection().isCollapsed && getSelection().containsNode(node, true);
  if (node.key === key || isInUse || isSelected) return;
  const scrolled = node.querySelector(".scroll")?.scrollTop ?? 0;
  const content = [draw()].flat().filter(Boolean);
  purge(node);
  Object.assign(node, { key, className: half ? "half" : "" });
  if (content.length) node.append(...(title ? [el("h2", {}, title)] : []), ...content);
  node.querySelectorAll(".chart").forEach((chart) => chart.draw());
  node.querySelector(".scroll")?.scrollTo(0, scrolled);
}

async function refresh() {
  clearTimeout(timer);
  const own = ++latest;
  const [name, search] = location.hash.slice(1).split(/\?(.*)/);
  const page = PAGES.has(name) ? name : "tree";
  const query = Object.fromEntries(new URLSearchParams(search));
  const place = address(page, { ...query, span: null });
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = [`#${page}`, `#${page}s`].includes(tab.hash) ? "page" : null;
  }
  const outcome = await PAGES.get(page)(ask, query).catch((error) => error);
  if (own !== latest) return;
  if (shown !== place) purge(main);
  shown = place;
  problem.hidden = !(outcome instanceof Error);
  problem.textContent = problem.hidden ? "" : outcome.message;
  timer = setTimeout(() => document.hidden || refresh(), REFRESH);
  if (problem.hidden) outcome.forEach((part, index) => fill(main.children[index] ?? main.appendChild(el("section", {})), part));
}

addEventListener("hashchange", refresh);
addEventListener("visibilitychange", refresh);
refresh();
