"""The checks that `make lint` adds to ruff's."""

import pytest

import layers


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("from plaingrpo.collate import _join", "imports plaingrpo.collate._join"),
        ("class A:\n    def f(self, chat):\n        return chat._date", "reads chat._date"),
        ("a, b = 1, 2", "several assignments"),
        ("print(a := 1)", "assigns inside an expression"),
    ],
)
def test_a_private_reach_or_a_dense_statement_is_found(code, fault):
    [found] = layers.style_faults({"data._new": code})
    assert fault in found


def test_a_class_may_use_its_own():
    code = "from plaingrpo.data.files import x\nclass A:\n    def f(self, a):\n        self._n = a._n"
    assert not list(layers.style_faults({"data._new": code}))
