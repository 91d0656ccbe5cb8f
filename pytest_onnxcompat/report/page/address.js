// The view lives in the address, by name, so that a link holds for a later report too.
const NO_VIEW = { find: "", backend: "", status: "", model: "", on: "", section: "" };

function viewInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.keys(NO_VIEW).map((name) => [name, given.get(name) ?? ""]));
}

function addressOf(view) {
  const given = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
  // Chat programs take a star at the end of a link for punctuation.
  return `#${given.toString().replaceAll("*", "%2A")}`;
}

function remember(view, { replace }) {
  if (addressOf(view) === addressOf(viewInAddress())) return;
  history[replace ? "replaceState" : "pushState"](null, "", addressOf(view));
}

// Each entry of the history also holds how far the page was scrolled, for Back to return there.
function rememberPlace() {
  const { scrollLeft, scrollTop } = byId("scroller");
  history.replaceState({ rows: lines.length, scrollLeft, scrollTop, scrollY }, "");
}

function returnTo({ rows, scrollLeft, scrollTop, scrollY }) {
  drawRows(rows);
  byId("scroller").scrollTo(scrollLeft, scrollTop);
  scrollTo(0, scrollY);
}
