// The panel of an opened cell.
const REMARK_STYLES = { Unchecked: "remark starred", Gap: "remark gap", Changed: "remark gap" };
const OUTPUT_TITLES = ["output", "probe", "largest error", "scaled", "error / limit", "judged by"];
// These lines of a failure's text give way to a fuller display of the remedies.
const REMEDY_LINES = /(?:\n {2}(?:remedy: {4}|code: {6}|in vain: {3}).*(?:\n {13}.*)*)+\n?/;
const MEANINGS = {
  cosine:
    "How alike in direction the output and the reference's are: 1 is the same, 0 unrelated and -1 opposite. " +
    "This is the lowest value on any call, or on any slice along axis=. Since a cosine ignores length, the norms must agree too.",
  "cosine of the worst row": "The least cosine of any vector along the last axis.",
  "top-1": "Agreement on the class: the share of rows whose highest score is in the same place as the reference's.",
  agreement: "The share of integers that equal the reference's.",
  tokens: "The share of greedy tokens that agree with eager torch's.",
  headroom: "The largest float16 value, 65504, divided by the largest value in the graph. Below 1, the graph overflows.",
};
const OUTPUTS_NOTE =
  "A probe is one input to the same graph: the example that it was exported with, a call of the test's own, " +
  "or one that was made automatically and is named for what it changes. " +
  "The scaled error is relative to the size of the output.";
const METRICS_NOTE = " Where a metric decides, single elements may be far off. If the test gives data=, a metric over all calls leaves out the automatic probes.";
const GOALS_NOTE =
  "A goal is a size, value or branch that the probes try to cover. Met: a probe covered it, whether or not it passed. " +
  "Ruled out: the model or the test does not allow it. Unmet: it stayed unchecked.";

// A metric of the user's own has no entry.
const meanings = (names) =>
  [...new Set(names)]
    .filter((name) => Object.hasOwn(MEANINGS, name))
    .map((name) => element("div", {}, element("dt", {}, name), element("dd", {}, MEANINGS[name])));

// Each row starts with whether it is beyond its limit.
function figures(titles, rows) {
  const line = ([isOver, ...texts]) =>
    element("tr", { class: isOver ? "over" : undefined }, texts.map((text) => element("td", {}, text)));
  const head = element("tr", {}, titles.map((title) => element("th", { scope: "col" }, title)));
  return element("div", { class: "figures" }, element("table", {}, head, rows.map(line)));
}

// A line that wraps hangs below its own start, or below the text after its label.
function preformatted(text) {
  const hang = (line) => line.match(/^ {2}[a-z ]{2,9}: +|^ */)[0].length || 2;
  const lines = text.split("\n").map((line) => element("span", { style: `--hang: ${hang(line)}ch` }, `${line}\n`));
  return element("pre", {}, lines);
}

// Not `navigator.clipboard`, which a page lacks if CI serves it without TLS.
function copyable(text) {
  const button = element("button", { type: "button", class: "copy" }, "Copy");
  button.onclick = () => {
    document.oncopy = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
    button.textContent = document.execCommand("copy") ? "Copied" : "Select it to copy";
    document.oncopy = null;
  };
  button.onblur = () => void (button.textContent = "Copy");
  return element("div", { class: "code" }, button, element("pre", {}, text));
}

function codePart({ code, imports, calls }, isOpen) {
  const where = imports ? "Save this as remedy.py, beside the file that imports it. " : "";
  const use = calls.length ? `In production, use its ${calls.join(" and ")}. ` : "";
  const sentence = element("p", {}, `${where}${use}It works without pytest-onnxcompat.`);
  return element("details", { open: isOpen }, element("summary", {}, "remedy.py"), sentence, copyable(code));
}

function remediesPart({ remedies = [], inVain }) {
  const card = (remedy, place) => {
    const { result, price, paste, imports, code, keptAt } = remedy;
    return element(
      "div",
      { class: `remedy${place ? "" : " best"}` },
      element("p", {}, element("b", {}, place ? "Also works: " : "Remedy: "), result),
      Boolean(price) && element("p", { class: "quiet" }, `Price: ${price}`),
      Boolean(imports) && [element("p", {}, "Import this from the remedy.py below:"), copyable(imports)],
      paste.flatMap(([where, lines]) => [element("p", {}, `${where}:`), copyable(lines)]),
      Boolean(keptAt) && element("p", { class: "quiet" }, `This report lacks the code. Its run saved it as ${keptAt}.`),
      Boolean(code) && codePart(remedy, !place),
    );
  };
  const tried = inVain && inVain.join("; ");
  return [...remedies.map(card), tried && element("p", { class: "in-vain quiet" }, element("b", {}, "Tried in vain: "), tried)];
}

// Many met goals are folded away, since they need nothing done.
function goalsPart(goals) {
  const group = ([state, count, listed]) => {
    const why = (reason) => reason && element("span", { class: "quiet" }, `: ${reason}`);
    // The reason of an unmet goal is a sentence that names the goal.
    const isNamed = (goal, reason) => state === "unmet" && reason.includes(goal);
    const items = listed.map(([goal, reason]) => element("li", {}, isNamed(goal, reason) ? reason : [goal, why(reason)]));
    const more = count > listed.length && element("li", { class: "quiet" }, `and ${count - listed.length} more`);
    return element("details", { open: state !== "met" || count <= 5 }, element("summary", {}, `${count} ${state}`), element("ul", {}, items, more));
  };
  return element(
    "section",
    { class: "goals" },
    element("h3", {}, "Goals of the probes"),
    goals.map(group),
    element("p", { class: "quiet" }, GOALS_NOTE),
  );
}

function interfacePart(graphs) {
  const graph = ([title, rows]) => [
    element("p", { class: "quiet" }, title),
    figures(["", "name", "type"], rows.map((row) => [false, ...row])),
  ];
  return element("details", { class: "interface" }, element("summary", {}, "Interface"), graphs.flatMap(graph));
}

function measurements({ metrics, timings, placement, steps, layers, outputs, moreOutputs, maps, goals }) {
  const part = (title, ...children) => element("section", {}, element("h3", {}, title), ...children);
  const plotted = (...contents) => Object.assign(part(...contents), { className: "plotted" });
  const note = (text) => element("p", { class: "quiet" }, text);
  const plain = (rows) => rows.map((row) => [false, ...row]);
  const groups = [
    [
      metrics &&
        part(
          "Metrics",
          figures(["metric", "output", "value", "at least"], metrics),
          element("dl", { class: "quiet" }, meanings(metrics.map(([, name]) => name))),
        ),
      timings &&
        part(
          "Latency",
          figures(["median", "p95", "eager torch"], plain([timings])),
          note("For the example, on a warmed engine. 95% of the runs took no longer than p95."),
        ),
      placement && part("Where the nodes ran", figures(["provider", "nodes"], plain(placement))),
    ],
    [
      steps && plotted("Error over steps", stepsPlot(steps)),
      layers &&
        plotted(
          "Error over layers",
          layersPlot(layers),
          figures(["node", "operator", "module", "error", "keep in"], plain(layers.table)),
        ),
    ],
    [
      outputs &&
        part(
          "Outputs",
          figures(OUTPUT_TITLES, outputs),
          moreOutputs && note(`${moreOutputs} more, none of them worse, are in the JSON report.`),
          note(OUTPUTS_NOTE + (metrics?.some((metric) => metric[4]) ? METRICS_NOTE : "")),
        ),
      maps &&
        part(
          "Where the errors lie",
          element("div", { class: "maps" }, maps.map(errorMap)),
          errorScale(),
          note("Each element's error divided by its limit, along the last two axes."),
        ),
      goals && goalsPart(goals),
    ],
  ];
  return groups.filter((parts) => parts.some(Boolean)).map((parts) => element("div", { class: "parts" }, parts));
}

function detailsPanel(row, column, cell) {
  const title = `${row.model} on ${column.heading}`;
  const summary = [cell.text, ...(cell.asides ?? [])].join(", ").replaceAll(", (", " (");
  const heading = element(
    "header",
    {},
    element("div", {}, element("h2", {}, title), element("p", { class: "quiet" }, `${summary} \u00b7 ${cell.facts}`)),
    element("button", { type: "button", class: "close" }, "Close"),
  );
  const [before, ...rest] = cell.remedies || cell.inVain ? (cell.message ?? "").split(REMEDY_LINES) : [cell.message];
  const after = rest.join("\n");
  const remarks = cell.remarks?.map(([kind, text]) =>
    element("p", { class: REMARK_STYLES[kind] }, element("b", {}, `${kind}: `), text),
  );
  return element(
    "div",
    { id: "panel", class: "panel", role: "region", "aria-label": title },
    heading,
    cell.status !== "fail" && remarks,
    Boolean(before) && preformatted(before),
    remediesPart(cell),
    Boolean(after) && preformatted(after),
    cell.status === "fail" && remarks, // the failure itself comes first
    measurements(cell),
    cell.interface && interfacePart(cell.interface),
    cell.seconds && element("p", { class: "quiet" }, `Stage times: ${cell.seconds}`),
  );
}
