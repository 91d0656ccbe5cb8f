// Keeps the controls, the address and the table in step.
const statusBoxes = [...document.getElementsByName("status")];
let view = NO_VIEW;
let drawnFilters = null;
let isTyping = false; // a search makes one entry in the history, not one for each letter

function offerBackends() {
  for (const family of new Set(report.columns.map((column) => column.family))) {
    const own = report.columns.filter((column) => column.family === family);
    byId("backend").add(new Option(own.length > 1 ? `${family}, all ${own.length} columns` : own[0].heading, family));
    for (const column of own.length > 1 ? own : []) byId("backend").add(new Option(column.heading, column.link));
  }
}

function explainMetrics() {
  const metrics = report.rows.flatMap((row) => row.cells.flatMap((cell) => cell?.metrics ?? []));
  byId("keyboard").before(...meanings(metrics.map(([, name]) => name)));
}

function drawFilters() {
  const named = columnsNamed(view.backend);
  const statuses = view.status.split(",").filter(Boolean);
  const columns = named.length ? named : report.columns;
  drawMatrix(select(view.find, columns, statuses));
  drawRankings(columns, view.backend);
  if (byId("search").value !== view.find) byId("search").value = view.find;
  const isFamily = named.length && named.length === columnsNamed(named[0].family).length;
  byId("backend").value = isFamily ? named[0].family : (named[0]?.link ?? "");
  for (const box of statusBoxes) {
    box.checked = statuses.includes(box.value);
    box.parentNode.querySelector(".count").textContent = selection.counts[box.value] ?? 0;
  }
  const isFiltered = Boolean(view.find.trim() || view.backend || view.status);
  const models = `${isFiltered ? `${selection.rows.length} of ` : ""}${plural(report.rows.length, "model")}`;
  const only = statuses.length ? ` (${statuses.join(", ")})` : "";
  byId("shown").textContent = `${plural(selection.cells.size, "cell")}${only} in ${models}.`;
  byId("clear").hidden = !isFiltered;
}

function draw() {
  const filters = JSON.stringify([view.find, view.backend, view.status]);
  if (filters !== drawnFilters) drawFilters();
  drawnFilters = filters;
  const opened = drawOpened(view.model, view.on);
  const named = columnsNamed(view.backend);
  const missing = [
    view.backend && !named.some((column) => hasRelease(column, view.backend)) && `the backend ${view.backend}`,
    view.model && !(opened && hasRelease(places.get(opened).column, view.on)) && `${view.model} on ${view.on}`,
  ].filter(Boolean);
  const instead = opened || named.length ? " This is the nearest." : "";
  byId("stale").textContent = `The link names ${missing.join(" and ")}, which is not here.${instead}`;
  byId("stale").hidden = !missing.length;
  for (const link of document.querySelectorAll("[data-section]")) {
    link.href = addressOf({ ...view, section: link.dataset.section });
  }
  fitToWindow();
}

function change(changes, { typed = false } = {}) {
  if (!(typed && isTyping)) rememberPlace();
  view = { ...view, section: "", model: "", on: "", ...changes };
  draw();
  remember(view, { replace: typed && isTyping });
  isTyping = typed;
}

function followAddress() {
  [view, isTyping] = [viewInAddress(), false];
  draw();
  const section = view.section && byId(view.section);
  if (history.state) returnTo(history.state);
  else if (section) section.scrollIntoView();
  else if (openButton()) reveal(openButton());
  (section || openButton())?.focus({ preventScroll: true });
}

function toggle(button) {
  const { row, column } = places.get(button);
  const before = button.getBoundingClientRect().top;
  change(button === openButton() ? {} : { model: row.model, on: column.link });
  // A panel that closes further up must not pull the cell away from under the pointer.
  const scrolling = byId("scroller").matches(".overflowing") ? byId("scroller") : window;
  scrolling.scrollBy(0, button.getBoundingClientRect().top - before);
  reveal(button);
}

byId("search").oninput = ({ target }) => change({ find: target.value }, { typed: true });
byId("search").onchange = () => void (isTyping = false);
byId("backend").onchange = ({ target }) => change({ backend: target.value });
for (const box of statusBoxes) {
  box.onchange = () => change({ status: statusBoxes.filter((b) => b.checked).map((b) => b.value).join(",") });
}
byId("filters").onsubmit = (event) => event.preventDefault();
byId("clear").onclick = (event) => {
  event.preventDefault();
  change(NO_VIEW);
  byId("top").focus();
};
body.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (places.has(button)) toggle(button);
  else if (button?.matches(".close")) toggle(openButton());
});
addEventListener("keydown", (event) => {
  if (event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape" && openButton()) toggle(openButton());
  if (event.key === "/") {
    event.preventDefault();
    byId("search").select();
    byId("search").focus();
  }
});
addEventListener("popstate", followAddress);
addEventListener("click", ({ target }) => target.closest("a") && rememberPlace(), true);
// Only once the scrolling rests, since browsers limit how often the history may be written.
let resting;
addEventListener("scroll", () => (clearTimeout(resting), (resting = setTimeout(rememberPlace, 150))), true);
addEventListener("resize", () => {
  if (needsList() === isListed) return fitToWindow();
  drawnFilters = null;
  draw();
});

document.documentElement.style.setProperty("--all-columns", report.columns.length);
history.scrollRestoration = "manual";
offerBackends();
explainMetrics();
followAddress();
