// Which cells a view asks for.
const searchTexts = new Map();

// What a cell says happened, and what mends it.
function searchText(column, cell) {
  if (!searchTexts.has(cell)) {
    const { status, text, asides, facts, findings, remedies, remarks } = cell;
    const mending = remedies?.flatMap(({ result, paste }) => ["remedy", result.replace(/: [^:]*$/, ""), ...paste.map(([, lines]) => lines)]);
    const said = remarks?.map(([kind, words]) => (kind === "Not diagnosed" ? kind : words));
    const parts = [column.details, status, text, asides, facts, findings, mending, said];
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
  const isOn = (column, word) => [column.backend, column.family].some((n) => n.toLowerCase() === word);
  const words = find.toLowerCase().match(/(?:op|remedy):"[^"]*"?|\S+/g) ?? [];
  const backends = words.filter((word) => report.columns.some((column) => isOn(column, word)));
  const inName = new Map(backends.map((word) => [word, wordTest(word, { whole: true })]));
  const tests = words.filter((word) => !backends.includes(word)).map(textTest);
  return (row, column, cell) => {
    // A backend's name may be a word of a model's name too, as "own" is in test_own_half.
    const wanted = backends.filter((word) => !inName.get(word)(row.model));
    return (!wanted.length || wanted.some((word) => isOn(column, word))) && tests.every((test) => test(row, column, cell));
  };
}

const unquoted = (name) => name.replaceAll('"', "");
const quoted = (name) => (/\s/.test(name) ? `"${unquoted(name)}"` : name);

function textTest(word) {
  const ranking = RANKINGS.find(({ prefix }) => word.startsWith(prefix));
  if (ranking) {
    const wanted = unquoted(word.slice(ranking.prefix.length));
    const isWanted = (name) => !wanted || [name, ...name.split(/\s+/)].some((own) => unquoted(own.toLowerCase()) === wanted);
    return (row, column, cell) => ranking.of(cell)?.some(isWanted);
  }
  const begins = wordTest(word);
  // "net" is to find resnet, but "if" is not to find a classifier.
  const isIn = word.length > 2 ? (name) => name.toLowerCase().includes(word) : begins;
  return (row, column, cell) =>
    [row.model, column.backend, ...(cell.operators ?? [])].some(isIn) || begins(searchText(column, cell));
}

const wordsOf = (text) => text.match(/[^\s(),=]+/g) ?? [];

// A name is a backend, perhaps with versions, and may come from a report that has other columns.
// This gives that backend's columns which have the most of those versions, from the oldest on.
function columnsNamed(name, among = report.columns) {
  const own = among.filter(({ family }) => name === family || [" ", "=="].some((sign) => name.startsWith(family + sign)));
  // An earlier word outweighs all later ones, so the runtime's release counts for more than torch's.
  const fit = (column) => wordsOf(name).reduce((sum, word) => 2 * sum + wordsOf(column.link).includes(word), 0);
  const best = Math.max(...own.map(fit));
  const nearest = own.filter((column) => fit(column) === best);
  const exact = nearest.filter((column) => column.link === name);
  return exact.length && name !== exact[0].family ? exact : nearest;
}

// Whether a column has the release that a name asks for, if it asks for one.
function hasRelease(column, name) {
  const release = wordsOf(name.slice(column.family.length).split(/ torch /)[0]).find((word) => /^\d/.test(word));
  return !release || wordsOf(column.link).includes(release);
}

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
  // A column with no result in these rows would only push the others off the screen.
  const isTelling = (cell) => cell && (cells.has(cell) || cell.status !== "skip");
  const telling = columns.filter((column) => !rows.length || rows.some((row) => isTelling(cellAt(row, column))));
  return { columns: telling, rows, cells, counts, isSearch: Boolean(find.trim() || statuses.length) };
}
