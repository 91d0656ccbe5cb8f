// Places are in percent, so a plot follows the window's width while its text keeps its size.
const percent = (share) => `${share.toFixed(2)}%`;
const errorText = (error) => (error === null ? "not finite" : error ? error.toExponential(1) : "0");

// Logarithmic, with a level below it for no error and one above it for null, which is not finite.
function errorAxis(errors) {
  const powers = errors.filter((error) => error > 0).map(Math.log10);
  const low = powers.length ? Math.ceil(Math.min(...powers)) - 1 : -8;
  const every = Math.ceil((Math.max(low + 1, ...powers) - low) / 4);
  const levels = [low];
  while (levels.at(-1) < Math.max(low + 1, ...powers)) levels.push(levels.at(-1) + every);
  const [top, bottom] = [errors.includes(null) ? 16 : 0, errors.includes(0) ? 84 : 100];
  const atPower = (power) => bottom - ((power - low) / (levels.at(-1) - low)) * (bottom - top);
  const ticks = levels.map((power) => [atPower(power), `1e${power}`]);
  if (top) ticks.push([0, "inf/NaN"]);
  if (bottom < 100) ticks.push([100, "0"]);
  return { ticks, y: (error) => (error === null ? 0 : error ? atPower(Math.log10(error)) : 100) };
}

function roundTicks(first, last) {
  const unit = 10 ** Math.max(0, Math.floor(Math.log10((last - first) / 5 || 1)));
  const every = [1, 2, 5, 10].map((n) => n * unit).find((size) => (last - first) / size <= 6);
  const ticks = [first];
  for (let tick = every; tick <= last; tick += every) if (tick > first) ticks.push(tick);
  return ticks;
}

function plot(description, axis, xTicks, ...marks) {
  const grid = axis.ticks.flatMap(([y, label]) => [
    shape("line", { x1: 0, x2: "100%", y1: percent(y), y2: percent(y) }),
    shape("text", { x: -6, y: percent(y), dy: 4, "text-anchor": "end" }, label),
  ]);
  const labels = xTicks.map(([x, label]) =>
    shape("text", { x: percent(x), y: "100%", dy: 17, "text-anchor": "middle" }, `${label}`),
  );
  return shape("svg", { class: "plot", role: "img", "aria-label": description }, grid, labels, ...marks);
}

// A strip that shows its figures under the pointer.
function reading(x, width, text) {
  const place = { x: percent(x - width / 2), width: percent(width), height: "100%" };
  return shape("rect", { class: "reading", ...place }, shape("title", {}, text));
}

function legend(entries) {
  const sample = () => shape("svg", { "aria-hidden": true }, shape("line", { x2: "100%", y1: 4, y2: 4 }));
  const items = entries.map(([style, name]) => element("span", { class: style }, sample(), name));
  return element("div", { class: "legend" }, items);
}

function stepsPlot({ last, stride, firstOver, lines }) {
  const ABSENT = -1;
  const axis = errorAxis(lines.flatMap(([, errors]) => errors));
  const x = (step) => (100 * step) / last;
  const paths = lines.map(([, errors], index) => {
    // "h0" makes a dot of a point that has no neighbour.
    const stroke = (error, run) =>
      `${run && errors[run - 1] !== ABSENT ? "L" : "M"}${x(run * stride)} ${axis.y(error)}h0`;
    const d = errors.map((error, run) => (error === ABSENT ? "" : stroke(error, run))).join("");
    return shape("path", { class: `line-${index}`, d });
  });
  const readings = Array.from({ length: Math.floor(last / stride) + 1 }, (_, run) => {
    const [from, to] = [run * stride, Math.min(last, (run + 1) * stride - 1)];
    const known = lines.filter(([, errors]) => run < errors.length && errors[run] !== ABSENT);
    const figures = known.map(([name, errors]) => `\n${name}: ${errorText(errors[run])}`).join("");
    return reading(x(from), x(stride), (from === to ? `step ${from}` : `steps ${from} to ${to}`) + figures);
  });
  const over = firstOver !== null && percent(x(firstOver));
  const caption = [
    `Scaled error from the example, step 0, to step ${last}.`,
    stride > 1 ? `Each point is the worst of ${stride} steps.` : "",
    over ? `First over the limit at step ${firstOver}.` : "",
  ].join(" ");
  const drawing = plot(
    caption,
    axis,
    roundTicks(0, last).map((step) => [x(step), step]),
    shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths.reverse()),
    over && shape("line", { class: "limit", x1: over, x2: over, y2: "100%" }),
    readings,
  );
  const names = legend(lines.map(([name], index) => [`line-${index}`, name]));
  return element("figure", {}, drawing, names, element("figcaption", {}, caption));
}

function layersPlot({ count, stride, bars }) {
  const axis = errorAxis(bars.map(([, error]) => error));
  const x = (place) => (100 * (place + 0.5)) / count;
  const width = Math.min(4, (60 * stride) / count);
  const stem = ([place, error, , isKept]) => {
    // Each bar stands in the middle of the nodes that it speaks for, so that none overlap.
    const middle = x(isKept ? place : Math.min(count - 1, place - (place % stride) + (stride - 1) / 2));
    const y = axis.y(error);
    const box = { x: percent(middle - width / 2), width: percent(width), y: percent(y), height: percent(100 - y) };
    const dot = Boolean(isKept) && shape("circle", { cx: percent(middle), cy: percent(y), r: 4 });
    return shape("g", { class: `stem ${isKept ? "kept" : "line-0"}` }, shape("rect", box), dot);
  };
  const [others, kept] = [0, 1].map((flag) => bars.filter((bar) => bar[3] === flag));
  const caption = [
    `The error that each of ${plural(count, "node")} adds, in the graph's order.`,
    stride > 1 ? `Each bar is the worst of ${stride}.` : "",
    kept.length ? `A dot marks the ${kept.length} to keep in float32.` : "",
  ].join(" ");
  const drawing = plot(
    caption,
    axis,
    roundTicks(1, count).map((number) => [x(number - 1), number]),
    [...others, ...kept].map(stem),
    bars.map(([place, error, node]) => reading(x(place), width * 1.6, `${node}: ${errorText(error)}`)),
  );
  return element("figure", {}, drawing, element("figcaption", {}, caption));
}

// Level 0 is within the limit, and each level above it is further off by a factor of the root of ten.
const levelColour = (level) =>
  level ? `color-mix(in oklab, var(--map-1), var(--map-9) ${12.5 * (level - 1)}%)` : "var(--map-0)";

function errorScale() {
  const labels = { 0: "within the limit", 1: "up to 3x", 2: "10x", 4: "100x", 6: "1,000x", 9: "over 10,000x, NaN, or had to be equal" };
  const entry = ([level, label]) => element("span", {}, element("i", { style: `background: ${levelColour(+level)}` }), label);
  return element("div", { class: "legend scale" }, Object.entries(labels).map(entry));
}

// Each canvas with its levels. It is painted once it is in the page, which has the theme's colours.
const errorMaps = new WeakMap();

function errorMap([name, probe, map]) {
  const [height, width] = [map.length, map[0].length];
  const canvas = element("canvas", { width, height, role: "img", "aria-label": `Where ${name} differs on ${probe}` });
  const zoom = Math.min(24, 320 / width, 120 / height);
  Object.assign(canvas.style, { width: `${width * zoom}px`, height: `${height * zoom}px` });
  errorMaps.set(canvas, map);
  return element("figure", {}, canvas, element("figcaption", {}, `${name} on ${probe}`));
}

function paintErrorMaps() {
  for (const canvas of document.querySelectorAll("canvas")) {
    const colours = Array.from({ length: 10 }, (_, level) => {
      canvas.style.color = levelColour(level);
      return getComputedStyle(canvas).color;
    });
    const pen = canvas.getContext("2d");
    errorMaps.get(canvas).forEach((levels, y) =>
      [...levels].forEach((level, x) => {
        pen.fillStyle = colours[level];
        pen.fillRect(x, y, 1, 1);
      }),
    );
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintErrorMaps);
