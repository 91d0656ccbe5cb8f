import pytest

from pytest_onnxcompat.core.row import Row


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (Row("a.py::test"), "a.py::test"),
        (Row("a.py::test", "dynamo", name="x"), "a.py::test[dynamo]::x"),
        (Row("a.py::T::test[4-b]", "torchscript", 18), "a.py::T::test[4-b-torchscript-opset18]"),
        (Row("a.py::test[-]", opset=20, name="#2"), "a.py::test[--opset20]::#2"),
        (Row("a.py::test[my_dynamo]", name="b[dynamo]"), "a.py::test[my_dynamo]::b[dynamo]"),
    ],
)
def test_stored_key_gives_the_row_back(row, key):
    assert row.key == key
    assert Row.from_key(key, row.name) == row


@pytest.mark.parametrize("exporter", ["ours", "my-dynamo", "v1.2"])
def test_own_exporter_is_recognised_where_it_is_known(exporter):
    row = Row("a.py::test[4]", exporter, name="x", transform="fp16")
    assert Row.from_key(row.key, "x", "fp16", exporter) == row
    assert Row.from_key("a.py::test[4]", exporter=exporter) == Row("a.py::test[4]")


def test_name_need_not_be_known_to_drop_the_variant():
    assert Row.from_key("a.py::test[4-dynamo]::x").plain_key == "a.py::test[4]::x"
    assert Row.from_key("a.py::test[4]::x").plain_key == "a.py::test[4]::x"
