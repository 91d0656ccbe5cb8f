"""The counts and ratios of a run, as far as it has got."""

from collections import Counter, defaultdict

from benchmarks.architectures.results import Results, is_exported


def show(folder, columns):
    for column in columns:
        first, raw, remedies = (
            Results(folder, name).column(column) for name in ("first", "raw", "remedies")
        )
        print(f"\n{column}")
        _show_verdicts(first)
        _show_failures(first, raw, remedies)
    first = Results(folder).column(columns[0])
    print(f"\ntimes on {columns[0]}, which has the work that the columns share")
    _show_times(checked := {n: row for n, row in first.items() if row["result"] != "left out"})
    again = Results(folder, "again").column(columns[0])
    if again := {name: row for name, row in again.items() if name in checked}:
        _show_rerun(checked, again)
        _show_rerun_of_all(folder, columns)
    _show_matrix({column: Results(folder).column(column) for column in columns})


def _show_matrix(columns):
    """In Markdown, with one row for the architectures whose cells are alike."""
    alike = defaultdict(list)
    for name, row in next(iter(columns.values())).items():
        if row["result"] != "left out":
            cells = tuple(_words(rows[name]) if name in rows else "" for rows in columns.values())
            alike[not is_exported(row), cells].append(name.removeprefix("transformers/"))
    print(f"\n| {' | '.join(columns)} | architectures |\n{'|---' * (len(columns) + 1)}|")
    for (_, cells), names in sorted(alike.items(), key=lambda x: (x[0][0], -len(x[1]))):
        print(f"| {' | '.join(cells)} | {', '.join(names)} |")


def _words(row):
    return f"**{row['stage']}**" if row["result"] == "fail" else row["result"]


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


def _show_rerun_of_all(folder, columns):
    first, again = Counter(), Counter()
    for column in columns:
        before, after = (Results(folder, name).column(column) for name in ("first", "again"))
        timed = [name for name, row in after.items() if "total" in row]
        first[column], again[column] = _total(before, timed), _total(after, timed)
    each = ", ".join(f"{column} {again[column]:.0f} of {first[column]:.0f} s" for column in columns)
    print(f"the same on all columns: {again.total() / first.total():.2f} ({each})")


def _show_failures(first, raw, remedies):
    failed = {name: row for name, row in first.items() if row["result"] == "fail"}
    for name, row in failed.items():
        print(row["text"].partition("  if known:")[0].rstrip())
        if name in raw:
            print(f"  raw: {' '.join(str(raw[name]['text']).split())[-300:]}")
        if name in remedies:
            print(f"  remedy: {remedies[name].get('remedy')}: {remedies[name]['result']}")
    alarms = [name for name, row in raw.items() if row["result"] != "fail"]
    print(f"of {len(failed)} failures, {len(raw)} were repeated raw. These do not show: {alarms}")
    results = dict(Counter(row["result"] for row in remedies.values()))
    print(f"of {len(failed)} failures, {len(remedies)} were diagnosed. With the remedy: {results}")
