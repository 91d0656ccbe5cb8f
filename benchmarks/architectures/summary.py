"""The counts and ratios of a finished run."""

import json
import statistics
from collections import Counter


def read(folder, round_name):
    rows = (json.loads(path.read_text()) for path in sorted((folder / round_name).glob("*.json")))
    return {row["name"]: row for row in rows}


def having(rows, *results):
    return [name for name, row in rows.items() if row["result"] in results]


def exported(rows):
    """The names whose graph got as far as a backend."""
    early = (None, "reference", "export", "validate")
    failed = [name for name in having(rows, "fail") if rows[name]["stage"] not in early]
    return sorted([*having(rows, "pass", "pass*", "built"), *failed])


def show_matrix(columns):
    """In Markdown."""
    print(f"\n| architecture | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name in exported(next(iter(columns.values()))):
        cells = (_words(rows[name]) if name in rows else "" for rows in columns.values())
        print(f"| {name} | {' | '.join(cells)} |")


def _words(row):
    return f"fail at {row['stage']}" if row["result"] == "fail" else row["result"]


def show(folder):
    first, again, failures = (read(folder, name) for name in ("first", "again", "failures"))
    _show_verdicts(first)
    checked = {name: row for name, row in first.items() if row["result"] != "left out"}
    _show_times(checked)
    if again:
        _show_rerun(checked, again)
    if failures:
        _show_failures(failures)


def _show_verdicts(rows):
    for name, row in rows.items():
        if row["result"] == "pass*":
            print(f"{name}: pass*: {row['text']}")
    for library in ("transformers", "timm"):
        own = (row for name, row in rows.items() if name.startswith(f"{library}/"))
        print(f"{library}: {dict(Counter(map(_words, own)))}")


def _show_times(rows):
    stages = Counter()
    for row in rows.values():
        stages.update(row["seconds"])
        stages["outside the stages"] += row["total"] - sum(row["seconds"].values())
    shares = (f"{stage} {seconds / stages.total():.1%}" for stage, seconds in stages.most_common())
    print(f"{stages.total():.0f} s: {', '.join(shares)}")
    passed = {name: row for name, row in rows.items() if row["result"] != "fail"}
    for title, some in [("all", rows), ("those that pass", passed)]:
        print(f"all that is not exporting, over exporting, for {title}: {_overhead(some):.2f}")
    pieces, covered, nodes = (
        sum(r[k] for r in passed.values()) for k in ("pieces", "covered", "nodes")
    )
    exporting = sum(row["seconds"]["export"] for row in passed.values())
    print(f"pieces over exporting, for those that pass: {pieces / (exporting or 1):.2f}")
    print(f"pieces cover {covered} of their {nodes} computing nodes")
    ratios = Counter({name: _overhead({name: row}) for name, row in rows.items()})
    print("the worst rows:", ", ".join(f"{name} {x:.1f}" for name, x in ratios.most_common(5)))


def _overhead(rows):
    export = sum(row["seconds"].get("export", 0) for row in rows.values())
    return _total(rows, rows) / export - 1 if export else 0


def _total(rows, names):
    return sum(rows[name]["total"] for name in names)


def _show_rerun(first, again):
    passed = [name for name in again if first[name]["result"] != "fail"]
    for title, names in [("all", again), ("those that pass", passed)]:
        if names:
            ratio = _total(again, names) / _total(first, names)
            print(f"a rerun over the first run, for {title}: {ratio:.2f}")
    print(f"{sum(again[name]['reused'] for name in passed)} of {len(passed)} exports were reused")
    for name, row in again.items():
        if row["result"] != first[name]["result"]:
            print(f"{name}: {first[name]['result']} at first, and then {row['result']}")
        elif name in passed and not row["reused"]:
            print(f"{name}: not reused: {row['why not reusable']}")


def _show_failures(rows):
    for name, row in rows.items():
        remedy = f"{row['remedy']} ({row['price']}): {row['pasted']}" if "remedy" in row else None
        print(f"{name}, at {row['stage']}\n  raw: {row['raw']}\n  remedy: {remedy}")
    print("false alarms:", [name for name in having(rows, "fail") if not rows[name]["raw"]])
    mended = {name: row for name, row in rows.items() if "remedy" in row}
    for stage, count in Counter(rows[name]["stage"] for name in having(rows, "fail")).items():
        print(f"at {stage}: {sum(r['stage'] == stage for r in mended.values())} of {count} mended")
    in_vain = [name for name, row in mended.items() if row["pasted"] not in ("pass", "built")]
    print("remedies that fail when pasted:", in_vain)
    if mended:
        median = statistics.median(row["exports to the first"] for row in mended.values())
        print(f"the first remedy takes a median of {median:.1f} exports")
