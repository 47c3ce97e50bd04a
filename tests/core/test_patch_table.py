"""The patch table and its import hook, on small modules of the tests' own."""

import importlib
import importlib.util
import sys
import threading
import types
import uuid
import warnings

import pytest

from npu_compat.core.table import Conflict, Lost, Patch, PatchTable, Skip

pytestmark = pytest.mark.torch_free


class Bench:
    """Modules that can be imported, and tables that patch them."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.tables = folder, []
        self.functions = types.ModuleType("npu_compat.test_patches")
        monkeypatch.setitem(sys.modules, self.functions.__name__, self.functions)
        monkeypatch.syspath_prepend(folder)

    def module(self, source="def answer(): return 'real'"):
        name = f"target_{uuid.uuid4().hex}"
        (self.folder / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return name

    def start(self, disabled=(), since="", **patches):
        vars(self.functions).update({name: function for name, (_, function) in patches.items()})
        table = PatchTable(
            [Patch(name, target, f"test_patches:{name}", "A gain.", since) for name, (target, _) in patches.items()]
        )
        self.tables.append(table)
        table.start(disabled)
        return table


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path, monkeypatch)
    yield made
    for table in made.tables:
        table.stop("the test ended")


def marking(name):
    return name, lambda edits: edits.wrap(sys.modules[name], "answer", lambda real: lambda: f"patched {real()}")


def state(table, name):
    entry = table.describe()[name]
    return entry["state"], entry["reason"]


def test_a_patch_waits_for_its_target_which_keeps_its_loader(bench):
    name = bench.module()
    table = bench.start(mark=marking(name))
    assert importlib.util.find_spec(name).origin.endswith(".py")
    assert name not in sys.modules and state(table, "mark") == ("pending", f"{name} is not imported")
    module = importlib.import_module(name)
    assert module.answer() == "patched real" and state(table, "mark") == ("applied", None)
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_names_imported_earlier_are_mended_and_restored(bench):
    name = bench.module()
    early = importlib.import_module(bench.module(f"from {name} import answer as taken"))
    real = early.taken
    table = bench.start(first=marking(name), second=marking(name))
    assert early.taken() == "patched patched real"
    table.stop("done")
    assert early.taken is sys.modules[name].answer is real and state(table, "first") == ("off", None)


def test_patches_keep_their_order_when_one_imports_a_target(bench):
    loaded, later, order = bench.module(), bench.module(), []
    importlib.import_module(loaded)
    bench.start(
        first=(loaded, lambda edits: edits.on_undo(list) or order.append(importlib.import_module(later).answer())),
        second=(loaded, lambda edits: edits.on_undo(list) or order.append("second")),
        third=marking(later),
    )
    assert order == ["patched real", "second"]


def test_nothing_applies_after_a_stop(bench):
    name, finders = bench.module(), list(sys.meta_path)
    bench.start(mark=marking(name)).stop("done")
    assert importlib.import_module(name).answer() == "real" and sys.meta_path == finders


def test_a_failed_import_can_be_tried_again(bench):
    name = bench.module("import sys\nassert 'ready' in sys.argv\ndef answer(): return 'real'")
    bench.start(mark=marking(name))
    with pytest.raises(AssertionError):
        importlib.import_module(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["ready"])
        assert importlib.import_module(name).answer() == "patched real"


def test_patches_that_fail_or_skip_leave_nothing_and_give_the_reason(bench):
    name = bench.module()
    module = importlib.import_module(name)

    def ending_in(error):
        def patch(edits):
            edits.set(module, "left", True)
            raise error

        return name, patch

    with pytest.warns(RuntimeWarning, match="'broken' failed.*KeyError"):
        table = bench.start(
            ["off"],
            broken=ending_in(KeyError("gone")),
            unfit=ending_in(Skip("too old")),
            off=marking(name),
            on=marking(name),
        )
    assert [state(table, patch) for patch in ("broken", "unfit", "off", "on")] == [
        ("failed", "KeyError: 'gone'"),
        ("skipped", "too old"),
        ("skipped", "NPU_COMPAT_DISABLE"),
        ("applied", None),
    ]
    assert not hasattr(module, "left") and module.answer() == "patched real"


def lose(edits):
    raise Lost("its class was renamed")


@pytest.mark.parametrize(("patch", "why"), [(lose, "its class was renamed"), (id, "it found nothing to change")])
def test_a_lost_patch_warns_once_and_says_what_is_lost(bench, patch, why):
    with pytest.warns(RuntimeWarning, match=f"{why}.*This is lost: A gain") as heard:
        table = bench.start(gone=(None, patch))
        table.stop("for a moment")
        table.start(())
    assert len(heard) == 1 and state(table, "gone") == ("failed", why)


@pytest.mark.parametrize("imported_first", [True, False])
@pytest.mark.parametrize(("since", "expected"), [("", "failed"), ("2.9", "failed"), ("2.11", "skipped")])
def test_a_target_that_the_library_lacks_does_not_stay_pending(bench, since, expected, imported_first):
    name = f"package_{uuid.uuid4().hex}"
    (bench.folder / name / "inner").mkdir(parents=True)
    (bench.folder / name / "__init__.py").write_text("__version__ = '2.10.1'")
    (bench.folder / name / "inner" / "there.py").touch()
    importlib.invalidate_caches()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if imported_first:
            importlib.import_module(name)
        table = bench.start(since=since, moved=marking(f"{name}.inner.moved"), there=marking(f"{name}.inner.there"))
        importlib.import_module(name)
    assert state(table, "moved") == (expected, f"{name} 2.10.1 has no {name}.inner.moved")
    assert state(table, "there")[0] == "pending" and len(heard) == (expected == "failed")


def test_a_module_whose_own_import_starts_the_table_is_patched_only_when_it_is_whole(bench):
    name = bench.module("import sys\nsys.modules['npu_compat.test_patches'].begin()\ndef answer(): return 'real'")
    bench.functions.begin = lambda: bench.start(mark=marking(name))
    module = importlib.import_module(name)
    assert module.answer() == "patched real" and type(module.__spec__) is importlib.machinery.ModuleSpec


def test_a_conflict_undoes_everything_and_reaches_the_user(bench):
    name = bench.module()
    module = importlib.import_module(name)

    def clash(edits):
        raise Conflict("remove that line")

    with pytest.raises(Conflict, match="remove that line"):
        bench.start(mark=marking(name), clash=(None, clash))
    assert module.answer() == "real" and not bench.tables[0].active


def test_threads_that_import_at_once_each_see_one_whole_patch(bench):
    names = [bench.module("import time\ntime.sleep(0.02)\ndef answer(): return 'real'") for _ in range(4)]

    def slowly(name):
        def patch(edits):
            threading.Event().wait(0.02)
            marking(name)[1](edits)

        return name, patch

    bench.start(**{f"mark{number}": slowly(name) for number, name in enumerate(names)})
    together, answers = threading.Barrier(12), []

    def use(name):
        together.wait()
        answers.append(importlib.import_module(name).answer())

    threads = [threading.Thread(target=use, args=(name,)) for name in names * 3]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == ["patched real"] * 12
