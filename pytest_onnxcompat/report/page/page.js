"use strict";
// Whatever comes from the report enters the page as a text node, never as markup.
const PAGE = 200;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("data").textContent);
const headings = [...byId("matrix").tHead.rows[0].cells].slice(1).map((th) => th.textContent);
const body = byId("matrix").tBodies[0];
let matching = [];
let shown = 0;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function filter() {
  const words = byId("search").value.toLowerCase();
  const column = byId("backend").value;
  const statuses = new FormData(byId("filters")).getAll("status");
  const mentions = (row, cell) =>
    [row.model, cell.text, cell.message, ...cell.remarks].some((t) => t.toLowerCase().includes(words));
  matching = rows.filter((row) =>
    (column ? [row.cells[column]] : row.cells).some(
      (cell) => cell && statuses.includes(cell.status) && mentions(row, cell),
    ),
  );
  body.replaceChildren();
  shown = 0;
  showMore();
}

function showMore() {
  const added = matching.slice(shown, shown + PAGE).map(rowElement);
  body.append(...added);
  shown += added.length;
  byId("shown").textContent = `${shown} of ${rows.length} models shown.`;
  byId("more").hidden = shown === matching.length;
  return added;
}

function rowElement(row) {
  const line = element("tr", {}, element("th", { scope: "row", title: row.model }, row.label));
  row.cells.forEach((cell, index) => {
    const place = line.insertCell();
    if (!cell) return place.append(element("span", { className: "quiet" }, "not run"));
    const button = element("button", { type: "button", className: `chip ${cell.status}` }, cell.text);
    button.setAttribute("aria-expanded", "false");
    button.onclick = () => {
      if (closeDetails(line) === button) return;
      button.setAttribute("aria-expanded", "true");
      line.after(details(`${row.model} on ${headings[index]}`, cell));
    };
    button.onkeydown = (event) => void (event.key === "Escape" && closeDetails(line));
    place.append(button);
  });
  return line;
}

function closeDetails(line) {
  const open = line.querySelector('[aria-expanded="true"]');
  if (open) {
    open.setAttribute("aria-expanded", "false");
    line.nextElementSibling.remove();
  }
  return open;
}

function details(title, cell) {
  const box = element("td", { colSpan: headings.length + 1 });
  box.append(element("p", { className: "quiet" }, `${title}: ${cell.facts}`));
  if (cell.message) box.append(element("pre", {}, cell.message));
  box.append(...cell.remarks.map((remark) => element("p", {}, remark)));
  if (cell.outputs.length) {
    const line = (tag, texts) => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));
    const titles = ["output", "probe", "largest error", "scaled", "error / limit", "over the limit"];
    box.append(element("table", {}, line("th", titles), ...cell.outputs.map((o) => line("td", o.slice(0, 6)))));
    box.append(...cell.outputs.filter((output) => output[6].length).map(errorPicture));
  }
  const times = cell.seconds.map(([stage, spent]) => `${stage} ${spent.toFixed(2)} s`);
  box.append(element("p", { className: "quiet" }, times.join(", ")));
  return element("tr", { className: "details" }, box);
}

function errorPicture([name, probe, , , , differing, map]) {
  const [height, width] = [map.length, map[0].length];
  const canvas = element("canvas", { width, height, role: "img" });
  canvas.setAttribute("aria-label", `Where the ${differing} elements of ${name} differ`);
  const zoom = Math.min(24, 380 / width, 160 / height);
  Object.assign(canvas.style, { width: `${width * zoom}px`, height: `${height * zoom}px` });
  const pen = canvas.getContext("2d");
  map.forEach((levels, y) =>
    [...levels].forEach((level, x) => {
      pen.fillStyle = level === "0" ? "#fff" : `hsl(355 80% ${78 - 7 * level}%)`;
      pen.fillRect(x, y, 1, 1);
    }),
  );
  const caption = `${name} on ${probe}, over its last two axes. White is within the limit; darker is further off.`;
  return element("figure", {}, canvas, element("figcaption", {}, caption));
}

byId("filters").oninput = filter;
byId("filters").onsubmit = (event) => event.preventDefault();
byId("more").onclick = () => showMore()[0].querySelector("button").focus();
filter();
