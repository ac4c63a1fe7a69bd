// The frame of the dashboard: the navigation, the program's state, and the page that the URL names.

import { useServer } from "./api.js";
import { moment } from "./format.js";
import { html, render, useEffect, useErrorBoundary, useLayoutEffect, useMemo, useRef, useState } from "./html.js";
import { currentPlace } from "./location.js";
import { Checkpoints } from "./pages/checkpoints.js";
import { Failures } from "./pages/failures.js";
import { Now } from "./pages/now.js";
import { Run } from "./pages/run.js";
import { Runs } from "./pages/runs.js";
import { Tools } from "./pages/tools.js";
import { keepScrollPositions } from "./scrolling.js";

const PAGES = new Map(Object.entries({ tree: Now, runs: Runs, run: Run, stats: Tools, failures: Failures, checkpoints: Checkpoints }));
const TABS = { tree: "Now", runs: "Runs", stats: "Tools", failures: "Failures", checkpoints: "Checkpoints" };
const STATES = {
  running: "is running",
  closed: "has ended",
  killed: "was killed, or died",
  silent: "has gone silent: it is dead, or its event loop is blocked",
};

function statusText({ program, state, seen, lost, nodes = {} }) {
  const size = Object.keys(nodes).length;
  const where = size ? ` on ${size === 1 ? "1 node" : `${size} nodes`}` : "";
  const when = !seen ? "; it has written no trace" : state === "running" ? "" : `; last seen ${moment(seen)}`;
  return `The program ${program ?? ""} ${STATES[state]}${where}${when}${lost ? `; ${lost} spans were lost` : ""}`;
}

function Guarded({ children }) {
  const [error] = useErrorBoundary(reportError);
  return error ? html`<p class="problem" role="alert">This page could not be drawn: ${error.message}</p>` : children;
}

function App() {
  const [place, setPlace] = useState(currentPlace);
  const { status, problems } = useServer();
  const main = useRef();
  const page = PAGES.has(place.page) ? place.page : "tree";
  const tab = page === "run" ? "runs" : page;
  const subject = `${page} ${place.query.id}`;

  useLayoutEffect(() => addEventListener("hashchange", () => setPlace(currentPlace())), []);
  useEffect(() => {
    document.title = `${page === "run" ? `Run ${place.query.id}` : TABS[tab]} · actorkit`;
  }, [subject]);
  // The link that had the focus may be gone. The keyboard then continues from the top of the new page.
  useEffect(() => {
    if (document.activeElement === document.body && status) main.current.focus({ preventScroll: true });
  }, [place]);
  const content = useMemo(() => html`<${Guarded} key=${subject}><${PAGES.get(page)} query=${place.query} /><//>`, [place]);
  return html`
    <header>
      <strong>actorkit</strong>
      <nav>${Object.entries(TABS).map(([name, title]) => html`<a href="#${name}" aria-current=${name === tab ? "page" : null}>${title}</a>`)}</nav>
      <span id="status" role="status" class=${status?.state}>${status && statusText(status)}</span>
    </header>
    <div role="alert">${problems.map((text) => html`<p class="problem">${text}</p>`)}</div>
    <main ref=${main} tabindex="-1">${content}</main>`;
}

keepScrollPositions();
render(html`<${App} />`, document.getElementById("app"));
