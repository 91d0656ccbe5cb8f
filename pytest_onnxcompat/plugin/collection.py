"""At collection: which backends there are, and a plan for each of our items."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from ..backends.pool import WorkerPool, backend_named, expand_all
from ..backends.registry import Registry
from ..core.result import EXPORTERS, NO_TRANSFORM, TRANSFORMS
from ..core.text import is_plain_name, one_line, unknown_name
from ..pipeline.plan import Plan, Variant
from ..releases.folders import CannotInstall
from ..verdict.markers import narrowed
from . import markers
from .keys import SETTINGS, VARIANT


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = config.stash[SETTINGS]
        self._registry = Registry(config.rootpath)
        self._backends = self._registry.backends
        self._asked: set[str] = set()
        self._problems: list[str] = []
        self._plans: dict[pytest.Item, Plan] = {}

    def variants(self, makes_checks: bool = False) -> list[Variant]:
        settings = self._settings
        exporters: Sequence[str | None] = settings.exporters or [None]
        opsets: Sequence[int | None] = settings.opsets or [None]
        listed = settings.transforms if makes_checks else ()
        transforms = [None if name == NO_TRANSFORM else name for name in listed] or [None]
        combinations = itertools.product(exporters, opsets, transforms, self.selected())
        return [Variant(backend, *rest) for *rest, backend in combinations]  # type: ignore[arg-type]

    def plan_items(self, items: Sequence[pytest.Item]) -> None:
        for name in self.selected():
            if problem := self._problem_with(name):
                self._problems.append(f"--onnx-backends or --onnx-require: {problem}")
        plans = self._plans = {item: self._plan(item) for item in items}
        transforms = self._transforms(plans.values())
        exporters = self._exporters(plans.values(), [*TRANSFORMS, *transforms])
        if self._problems:
            self._refuse()
        elif plans:
            from .items import ItemHooks

            hooks = ItemHooks(self._config, plans, self._backends, transforms, exporters)
            self._config.pluginmanager.register(hooks)

    def read_added_markers(self) -> None:
        """Those that a conftest's `pytest_collection_modifyitems` has put on the items."""
        if self._problems:
            return
        for item, plan in self._plans.items():
            if markers.has_more(item, plan):
                self._plans[item] = self._marked(item, plan)
        if self._problems:
            self._refuse()

    def selected(self) -> tuple[str, ...]:
        self._ask_plugins()
        return expand_all(self._settings.backends, self._backends)

    def install_releases(self) -> None:
        """xdist's controller may not know every variant. Its workers then install the rest."""
        names = tuple(name for name in self.selected() if not self._problem_with(name))
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        pool = WorkerPool(self._backends, self._settings._replace(backends=names))
        try:
            pool.install(lambda line: terminal.write_line(one_line(line)) if terminal else None)
        except CannotInstall as reason:
            raise pytest.UsageError(one_line(str(reason))) from None

    def _problem_with(self, backend: str) -> str | None:
        try:
            backend_named(backend, self._backends)
        except ValueError as error:
            return str(error)
        return None

    def _refuse(self) -> None:
        error = pytest.UsageError("\n".join(dict.fromkeys(self._problems)))
        if not hasattr(self._config, "workerinput"):
            raise error
        self._config.pluginmanager.register(_WorkerUsageError(str(error), self._plans))

    def _plan(self, item: pytest.Item) -> Plan:
        fixtures = getattr(item, "fixturenames", ())
        variant = getattr(getattr(item, "callspec", None), "params", {}).get(VARIANT)
        if variant is None:  # the test uses only onnx_export, so it has no backend and no cell
            return Plan(item.nodeid, self.variants()[0], has_cells=False)
        plan = Plan(
            variant.test_of(item.nodeid),
            variant,
            makes_checks="onnx_compat" in fixtures,
            has_own_assertions="onnx_backend" in fixtures,
        )
        return self._marked(item, plan)

    def _marked(self, item: pytest.Item, plan: Plan) -> Plan:
        try:
            marked = markers.markers_of(item, self._backends)
        except ValueError as error:
            self._problems.append(f"{plan.test}: {error}")
            return plan
        gaps, tolerances, why = narrowed(marked, plan.variant.backend)
        gaps = [] if self._config.getoption("runxfail", False) else gaps
        return replace(plan, gaps=gaps, tolerances=tolerances, skip_reason=why, markers=marked)

    def _ask_plugins(self) -> None:
        """Ask each plugin once for its backends. New conftests may appear during collection."""
        caller = self._config.hook.pytest_onnx_backends
        for hook in (hooks := caller.get_hookimpls()):
            if hook.plugin_name not in self._asked:
                self._asked.add(hook.plugin_name)
                try:
                    others = [other.plugin for other in hooks if other.plugin is not hook.plugin]
                    ask = self._config.pluginmanager.subset_hook_caller(caller.name, others)
                    for offered in ask(config=self._config):
                        self._registry.add(offered, hook.plugin_name)
                except (TypeError, ValueError) as error:
                    self._problems.append(f"pytest_onnx_backends in {hook.plugin_name}: {error}")

    def _transforms(self, plans: Iterable[Plan]) -> dict[str, Callable[..., None]]:
        """The transforms that plugins offer. Checks the names in the options and markers too."""
        found = self._offered("transform", "source, target, feeds", taken=EXPORTERS)
        known = [NO_TRANSFORM, *TRANSFORMS, *found]
        unknown = [("--onnx-transforms", n) for n in self._settings.transforms if n not in known]
        # A marker may name a function that is passed to `check`, which we cannot know yet. So
        # only a near miss, such as "float16" for "fp16", is a mistake.
        for plan in plans:
            for name in [g.transform for g in plan.gaps] + [t.transform for t in plan.tolerances]:
                if name and name not in known and name.lower().replace("float", "fp") in known:
                    unknown.append((plan.test, name))
        self._problems += [f"{at}: {unknown_name('transform', n, known)}" for at, n in unknown]
        return found

    def _exporters(self, plans: Iterable[Plan], taken: Iterable[str]) -> dict[str, Any]:
        """As `_transforms`, for exporters."""
        found = self._offered("exporter", "model, args, kwargs, target", taken)
        known = [*EXPORTERS, *found]
        unknown = [("--onnx-exporters", n) for n in self._settings.exporters if n not in known]
        for plan in plans:  # "dinamo" is a mistake, while "my_dynamo" may be a function
            for name in filter(None, (gap.exporter for gap in plan.gaps)):
                is_near = difflib.get_close_matches(name.lower(), known, cutoff=0.8)
                if is_near and not any(other in name for other in known):
                    unknown.append((f"{plan.test}: onnx_gap", name))
        self._problems += [f"{at}: {unknown_name('exporter', n, known)}" for at, n in unknown]
        return found

    def _offered(self, kind: str, parameters: str, taken: Iterable[str]) -> dict[str, Any]:
        """The functions by name that plugins return from `pytest_onnx_<kind>s`.

        `taken` are the names of the other kind, since a row's key does not say which kind it has.
        """
        hook, found = f"pytest_onnx_{kind}s", dict[str, Any]()
        for offered in getattr(self._config.hook, hook)(config=self._config):
            wrong = list(_mistakes(offered, kind, parameters, [*taken, *found]))
            self._problems += [f"{hook}: {problem}" for problem in wrong]
            found.update({} if wrong else offered)
        return found


def _mistakes(offered: Any, kind: str, parameters: str, taken: Iterable[str]) -> Iterator[str]:
    if not isinstance(offered, Mapping):
        yield f"must return a dict of functions by name, not {offered!r}"
        return
    for name, function in offered.items():
        if not is_plain_name(name):
            article = "an" if kind == "exporter" else "a"
            yield f"{name!r} cannot name {article} {kind}: use letters, digits, - _ and ."
        elif name in (NO_TRANSFORM, *taken):
            yield f"the name '{name}' is taken"
        elif not callable(function):
            yield f"'{name}' must be a function of ({parameters}), not {function!r}"


class _WorkerUsageError:
    """Fails our tests with a usage error. Raised on an xdist worker, it would look like a crash."""

    def __init__(self, message: str, items: Iterable[pytest.Item]) -> None:
        self._message = message
        self._items = set(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item in self._items:
            item.session.shouldfail = self._message
            pytest.fail(self._message, pytrace=False)
