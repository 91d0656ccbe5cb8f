// Which cells a view asks for.
const searchTexts = new Map();

// What a cell says happened. Its advice is left out, since every failure has "onnx_gap" and "if" there.
function searchText(column, cell) {
  if (!searchTexts.has(cell)) {
    const { status, text, asides, facts, findings, message, remarks } = cell;
    const parts = [column.details, status, text, asides, facts, findings ?? message, remarks?.map(([, said]) => said)];
    searchTexts.set(cell, parts.flat().join("\n"));
  }
  return searchTexts.get(cell);
}

// A test for text in which some word starts with this one, or is this one. "Gather" in "ScatterGather" is a word.
function wordTest(word, { whole = false } = {}) {
  const escaped = word.replace(/[^\p{L}\p{N}]/gu, (sign) => `\\u{${sign.codePointAt(0).toString(16)}}`);
  const start = /^\p{L}/u.test(word) ? "(?<!\\p{Script=Latin})" : "";
  const pattern = new RegExp(`${start}${escaped}${whole ? "(?![\\p{L}\\p{N}])" : ""}`, "iu");
  return (text) => pattern.test(text) || pattern.test(text.replace(/(\p{Ll})(\p{Lu})/gu, "$1 $2"));
}

// Every word must fit, but a cell need be on only one of the backends that are named.
function finder(find) {
  const isOn = (column, word) => [column.backend, column.backend.split("==")[0]].some((n) => n.toLowerCase() === word);
  const words = find.toLowerCase().split(/\s+/).filter(Boolean);
  const backends = words.filter((word) => report.columns.some((column) => isOn(column, word)));
  const inName = new Map(backends.map((word) => [word, wordTest(word, { whole: true })]));
  const tests = words.filter((word) => !backends.includes(word)).map(textTest);
  return (row, column, cell) => {
    // A backend's name may be a word of a model's name too, as "own" is in test_own_half.
    const wanted = backends.filter((word) => !inName.get(word)(row.model));
    return (!wanted.length || wanted.some((word) => isOn(column, word))) && tests.every((test) => test(row, column, cell));
  };
}

function textTest(word) {
  const isOperator = (operator) => operator.toLowerCase().split(/\s+/).includes(word.slice(3));
  if (word.startsWith("op:")) return (row, column, cell) => cell.operators?.some(isOperator);
  const begins = wordTest(word);
  // "net" is to find resnet, but "if" is not to find a classifier.
  const isIn = word.length > 2 ? (name) => name.toLowerCase().includes(word) : begins;
  return (row, column, cell) =>
    [row.model, column.backend, ...(cell.operators ?? [])].some(isIn) || begins(searchText(column, cell));
}

const columnsNamed = (name) => report.columns.filter((c) => [c.name, c.backend, c.heading].includes(name));
const cellAt = (row, column) => row.cells[report.columns.indexOf(column)];

// `counts` leaves the choice of statuses aside: each says what choosing it would show.
function select(find, columns, statuses) {
  const isFound = finder(find);
  const [cells, counts] = [new Set(), {}];
  for (const row of report.rows) {
    for (const column of columns) {
      const cell = cellAt(row, column);
      if (!cell || !isFound(row, column, cell)) continue;
      counts[cell.status] = (counts[cell.status] ?? 0) + 1;
      if (!statuses.length || statuses.includes(cell.status)) cells.add(cell);
    }
  }
  const rows = report.rows.filter((row) => row.cells.some((cell) => cells.has(cell)));
  return { columns, rows, cells, counts, isSearch: Boolean(find.trim() || statuses.length) };
}
