// The table: its rows, the opened cell, and the keys that move between cells.
const PAGE = 200;
const table = byId("matrix");
const body = table.tBodies[0];
const places = new WeakMap(); // of each cell's button: its row and column
let selection = null;
let lines = []; // the table's rows so far, one for each of the selection's first rows
let isListed = false; // whether each row lists its matches, in place of a column for each backend
let detour = {}; // the button that an arrow last led to, and the column that it was meant to be in

const openButton = () => body.querySelector('[aria-expanded="true"]');
const buttonsOf = (line) => [...line.querySelectorAll(isListed ? "button:not(.unmatched), [aria-expanded=true]" : "button")];

// Where the columns do not fit, a match could lie off screen, behind cells that are none.
function needsList() {
  const least = byId("ruler");
  least.style.setProperty("--columns", selection.columns.length);
  return selection.isSearch && selection.columns.length > 1 && least.offsetWidth > byId("scroller").offsetWidth + 1;
}

function drawMatrix(selected) {
  [selection, lines] = [selected, []];
  isListed = needsList();
  const heading = ({ backend, family, details }) =>
    element("th", { scope: "col" }, family, element("small", {}, unbroken(`${backend.slice(family.length)} ${details}`)));
  const headings = isListed ? [element("th", { scope: "col" }, "matching cells")] : selection.columns.map(heading);
  table.tHead.replaceChildren(element("tr", {}, element("th", { scope: "col" }, "model"), headings));
  table.style.setProperty("--columns", headings.length);
  table.classList.toggle("listed", isListed);
  body.replaceChildren();
  drawRows(PAGE);
  makeTabStop(lines[0] && buttonsOf(lines[0])[0]);
  byId("scroller").scrollTo(0, 0);
}

function drawRows(upTo) {
  const added = selection.rows.slice(lines.length, upTo).map(rowElement);
  body.append(...added);
  lines.push(...added);
  const rest = selection.rows.slice(lines.length);
  const notable = ["fail", "fixed", "pass*"].flatMap((status) => {
    const count = rest.flatMap((row) => row.cells).filter((c) => selection.cells.has(c) && c.status === status).length;
    return count ? [`${count} ${status}`] : [];
  });
  byId("rest").hidden = !rest.length;
  byId("unseen").textContent = `${plural(rest.length, "more model")}${notable.length ? `, with ${notable.join(", ")}` : ""}.`;
  return added;
}

function rowElement(row) {
  // A long name breaks between its parts where it can.
  const parts = row.label.split(/(?<=[/_-])|(?=\[)/).flatMap((part) => [part, element("wbr", {})]);
  const tags = row.tags.flatMap((tag) => [" ", element("span", { class: "tag" }, tag)]);
  // Shown where the columns do not fit, so that a row whose failure is off screen does not look green.
  const red = selection.columns.filter((column) => ["fail", "fixed"].includes(cellAt(row, column)?.status));
  const redOn = red.length ? `\u00d7 ${red.map((column) => column.name).join(", ")}` : undefined;
  const name = element("th", { scope: "row", title: row.model, "data-red": redOn }, parts, tags);
  const chips = selection.columns.map((column) => chip(row, column));
  const groups = isListed ? [chips] : chips;
  return element("tr", { class: "model" }, name, groups.map((group) => element("td", {}, group)));
}

// A line breaks between words, and never at the hyphen of "5e-06". A long word breaks between its parts.
function unbroken(text) {
  const words = text.split(/( )/).map((word) => word.split(/(?<=\p{Ll})(?=\p{Lu})|(?<=[_:=.])(?=\p{L})/u));
  return words.flatMap((parts) => parts.flatMap((part) => (part.trim() ? [element("i", {}, part), element("wbr", {})] : part)));
}

function chip(row, column) {
  const cell = cellAt(row, column);
  if (!cell) return element("span", { class: "absent" }, "not run");
  const [style, sign] = report.kinds[cell.status];
  const classes = `chip ${style}${selection.cells.has(cell) ? "" : " unmatched"}`;
  const button = element(
    "button",
    { type: "button", class: classes, tabindex: -1, "aria-expanded": "false", title: cell.asides?.join(", ") },
    isListed && element("b", {}, `${column.heading} `),
    element("span", {}, element("span", { "aria-hidden": "true" }, `${sign}\u00a0`), unbroken(cell.text)),
    cell.asides?.flatMap((aside) => [" ", element("small", {}, unbroken(aside))]),
    cell.mending && [" ", element("small", { class: "mended" }, "remedy")],
  );
  places.set(button, { row, column });
  return button;
}

// Of columns that fit a link equally well, it means the newest that is not pinned.
const likelier = (one, newer) => (one && one.backend === one.family && newer.backend !== newer.family ? one : newer);

// Returns the cell's button, if it is among those selected.
function drawOpened(model, columnName) {
  openButton()?.setAttribute("aria-expanded", "false");
  body.querySelector(".details")?.remove();
  const index = selection.rows.findIndex((row) => row.model === model);
  const row = selection.rows[index];
  const column = row && columnsNamed(columnName, selection.columns.filter((c) => cellAt(row, c))).reduce(likelier, null);
  if (!column) return null;
  if (index >= lines.length) drawRows(PAGE * Math.ceil((index + 1) / PAGE));
  const button = [...lines[index].querySelectorAll("button")].find((other) => places.get(other).column === column);
  button.setAttribute("aria-expanded", "true");
  const panel = detailsPanel(row, column, cellAt(row, column));
  lines[index].after(element("tr", { class: "details" }, element("td", { colspan: lines[index].cells.length }, panel)));
  paintErrorMaps();
  makeTabStop(button);
  return button;
}

function fitToWindow() {
  byId("scroller").classList.toggle("overflowing", table.offsetWidth > byId("scroller").clientWidth + 1);
  table.style.setProperty("--headings", `${table.tHead.offsetHeight + 8}px`);
}

// As much of the panel as fits without losing sight of its cell.
function reveal(button) {
  fitToWindow();
  if (button === openButton()) byId("panel").scrollIntoView({ block: "nearest" });
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
  // Its headings are pinned to its own top, which must then be in the window.
  document.querySelector(".overflowing")?.scrollIntoView({ block: "nearest" });
  button.focus({ preventScroll: true });
}

// The whole table is one stop for Tab, which would else take a thousand presses to get past it.
function makeTabStop(button) {
  body.querySelector('.chip[tabindex="0"]')?.setAttribute("tabindex", -1);
  button?.setAttribute("tabindex", 0);
}

function neighbour(button, key) {
  const index = lines.indexOf(button.closest("tr"));
  const across = buttonsOf(lines[index]);
  const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[key];
  const to = { ArrowUp: index - 1, ArrowDown: index + 1, Home: 0, End: lines.length - 1 }[key];
  const beside = across[across.indexOf(button) + step];
  // In a list, the cells of a row lie below one another.
  if (to === undefined || (isListed && beside)) return beside;
  if (to === lines.length) drawRows(lines.length + PAGE);
  if (!lines[to]) return undefined;
  if (isListed) return buttonsOf(lines[to]).at(key === "ArrowUp" || key === "End" ? -1 : 0);
  // That row may have no cell in this column. Its nearest will do, and the next row goes back to it.
  const column = button === detour.button ? detour.column : button.parentNode.cellIndex;
  const distance = (other) => Math.abs(other.parentNode.cellIndex - column);
  detour = { column, button: buttonsOf(lines[to]).sort((a, b) => distance(a) - distance(b))[0] };
  return detour.button;
}

body.addEventListener("focusin", ({ target }) => places.has(target) && makeTabStop(target));
body.addEventListener("keydown", (event) => {
  // With a modifier, the arrows are the browser's Back and Forward.
  if (!places.has(event.target) || event.altKey || event.metaKey) return;
  const next = neighbour(event.target, event.key);
  // At the end of a row, the browser would scroll the cell out of sight.
  if (next || ["ArrowLeft", "ArrowRight"].includes(event.key)) event.preventDefault();
  if (next) reveal(next);
});
byId("more").onclick = () => reveal(buttonsOf(drawRows(lines.length + PAGE)[0])[0]);
