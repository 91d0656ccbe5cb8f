// Which remedy, and which operator, stands between the most models and a pass.
const RANKINGS = [
  { id: "remedies", title: "remedy that works", prefix: "remedy:", of: (cell) => cell.mending },
  { id: "blockers", title: "blocking operator", prefix: "op:", of: (cell) => cell.operators },
];

// A model counts once, on however many columns it is blocked.
function ranked(columns, namesOf) {
  const found = new Map();
  for (const row of report.rows) {
    for (const column of columns) {
      for (const name of namesOf(cellAt(row, column) ?? {}) ?? []) {
        if (!found.has(name)) found.set(name, { name, rows: new Set(), on: new Map() });
        const { rows, on } = found.get(name);
        rows.add(row);
        on.set(column.family, (on.get(column.family) ?? new Set()).add(row));
      }
    }
  }
  return [...found.values()].sort((a, b) => b.rows.size - a.rows.size || a.name.localeCompare(b.name));
}

function drawRankings(columns, backend) {
  const tables = RANKINGS.flatMap(({ id, title, prefix, of }) => {
    const entries = ranked(columns, of);
    const line = ({ name, rows, on }) => {
      const href = addressOf({ find: prefix + quoted(name), backend, section: "top" });
      const backends = [...on].sort(([, a], [, b]) => b.size - a.size);
      const where = backends.map(([family, own]) => (on.size > 1 ? `${family} (${own.size})` : family)).join(", ");
      const bar = element("span", { class: "bar", style: `--share: ${rows.size / entries[0].rows.size}` });
      return element("tr", {}, [element("a", { href }, name), where, [bar, ` ${rows.size}`]].map((part) => element("td", {}, part)));
    };
    const head = element("tr", {}, [title, "on", "models"].map((text) => element("th", { scope: "col" }, text)));
    return entries.length ? [element("table", { id }, head, entries.map(line))] : [];
  });
  byId("rankings").replaceChildren(...tables);
  byId("operators").hidden = document.querySelector('[data-section="operators"]').hidden = !tables.length;
}
