import concurrent.futures
import importlib
import inspect
import re
import types

import pytest

from ingot._compiler.sizes import env
from ingot._torch.patching import for_workers, in_this_thread

SOURCE = """
FLAG = False
class Kind: ...
def answer(): return "real"
def indirect(): return answer(), bool(FLAG)
"""


class Base:
    def inherited(self):
        return "real"


class Thing(Base):
    value = 1

    def method(self):
        return "real"

    @staticmethod
    def plain():
        return "real"


def elsewhere(function, **options):
    with concurrent.futures.ThreadPoolExecutor(1, **options) as pool:
        return pool.submit(function).result()


def test_a_module_changes_only_for_this_thread_and_its_workers():
    module = types.ModuleType("library")
    exec(SOURCE, vars(module))
    before = dict(vars(module))

    def look():
        return module.answer(), module.indirect(), module.Kind, module.FLAG, hasattr(module, "new")

    real, ours = look(), ("ours", ("ours", True), int, True, True)
    with in_this_thread(module, answer=lambda: "ours", FLAG=True, Kind=int, new=1):
        assert look() == ours
        assert elsewhere(look) == real
        assert elsewhere(lambda: module.answer) is before["answer"]
        assert elsewhere(look, initializer=for_workers()) == ours
        with in_this_thread(module, answer=lambda: "inner"):
            assert module.answer() == "inner"
        assert look() == ours
    assert vars(module) == before and type(module) is types.ModuleType


@pytest.mark.parametrize("whole_class", [True, False])
def test_a_class_or_an_instance_changes_only_for_this_thread(whole_class):
    thing, before = Thing(), dict(vars(Thing))

    def look():
        return thing.method(), thing.inherited(), thing.plain(), thing.value

    def ours(*self):
        return "ours"

    plain = staticmethod(ours) if whole_class else ours
    with in_this_thread(Thing if whole_class else thing, method=ours, inherited=ours, plain=plain, value=2):
        assert look() == ("ours", "ours", "ours", 2)
        assert elsewhere(look) == ("real", "real", "real", 1)
    assert vars(Thing) == before and vars(thing) == {} and type(thing) is Thing


@pytest.mark.parametrize("module", env._LAYOUT_CODE)
def test_the_functions_that_only_work_out_layouts_still_exist(module):
    defined = set(re.findall(r"def (\w+)\(", inspect.getsource(importlib.import_module(module))))
    assert env._LAYOUT_CODE[module] <= defined
