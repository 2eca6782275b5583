"""`ingot run` on .npy files, as NumPy writes them."""

import io

import numpy as np
import packages
import pytest
from packages import Entry, command
from safetensors.numpy import load_file, save_file

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "float32", "float64", "complex64"]


def saved(array, version=None, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, version, **options)
    return file.getvalue()


def run(path, *sources):
    outputs = path.with_name("out.safetensors")
    done = command("run", path, *(part for source in sources for part in ("--inputs", source)), "--outputs", outputs)
    return done, list(dict(sorted(load_file(outputs).items())).values()) if done.returncode == 0 else None


def copying(path, dtype, shape):
    """`forward(x)` returns the bytes of x in the order in which the runtime has them."""
    entry = Entry()
    sizes = [entry.expr("int", size) for size in shape]
    strides = [entry.expr("int", int(np.prod(shape[axis + 1 :]))) for axis in range(len(shape))]
    entry.names.append("x")
    entry.add("inputs", {"kind": "tensor", "dtype": dtype, "sizes": sizes, "strides": strides})
    entry.add("outputs", {"kind": "tensor", "dtype": dtype, "sizes": sizes})
    x, y = ({"buffer": entry.add("buffers", {"kind": kind, "index": 0})} for kind in ("input", "output"))
    entry.step("copy", [(x, "r"), (y, "w")], bytes=entry.expr("int", int(np.prod(shape)) * np.dtype(dtype).itemsize))
    return packages.write(path, entry)


def random_array(dtype, shape):
    real, imaginary = np.random.default_rng(0).uniform(0, 120, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype == "complex64" else real > 60 if dtype == "bool" else real, dtype)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [*((dtype, (2, 3, 4)) for dtype in DTYPES), ("float32", ()), ("int64", (3, 0, 2)), ("int16", (2, 1, 3, 1, 5))],
)
def test_every_order_byte_order_and_version(tmp_path, dtype, shape):
    path, file = copying(tmp_path / "model.ingot", dtype, shape), tmp_path / "x.npy"
    x = random_array(dtype, shape)
    for order, endian, version in ("C", "<", 1), ("F", "<", 2), ("C", ">", 3), ("F", ">", 1):
        file.write_bytes(saved(x.astype(x.dtype.newbyteorder(endian), order), (version, 0)))
        done, outputs = run(path, file)
        assert done.stderr == ""
        np.testing.assert_array_equal(outputs[0], x, strict=True)


def test_headers_of_other_writers(tmp_path):
    path, file = copying(tmp_path / "model.ingot", "int16", (2, 3)), tmp_path / "x.npy"
    x = random_array("int16", (2, 3))
    for header in (
        b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }    \n",
        b'{"shape":(2,3,),"fortran_order":False,"descr":"=i2"}',
    ):
        file.write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + x.tobytes())
        np.testing.assert_array_equal(run(path, file)[1][0], x, strict=True)


def test_files_are_named_by_option_by_stem_or_by_being_the_only_input(tmp_path):
    folder = tmp_path / "lr=0.1"
    folder.mkdir()
    x = random_array("float32", (3,))
    for name, value in ("x", x), ("count", 7), ("data", x + 1), ("quarter", 0.25):
        np.save(folder / name, value)
    save_file({"x": x * 2, "count": np.array(1), "flag": np.array(False)}, rest := folder / "rest.safetensors")

    assert run(packages.identity(tmp_path / "one.ingot"), folder / "data.npy")[1][0].tolist() == (x + 1).tolist()
    path = packages.scalars(tmp_path / "model.ingot")
    for sources, expected in [
        ((folder / "count.npy", folder / "x.npy"), [x.tolist(), 7, 0.5, True]),
        ((rest, f"x={folder}/data.npy", f"scale={folder}/quarter.npy"), [(x + 1).tolist(), 1, 0.25, False]),
    ]:
        assert [output.tolist() for output in run(path, *sources)[1]] == expected
    for sources, message in [
        ((folder / "data.npy", folder / "count.npy"), "say --inputs x=FILE"),
        ((rest, folder / "quarter.npy"), "has no input 'quarter'"),
        ((f"x={rest}",), "not a .npy file"),
        ((f"x={folder}/absent.npy",), "absent.npy: No such file"),
    ]:
        done, _ = run(path, *sources)
        assert (done.returncode, message in done.stderr) == (4, True), done.stderr


def test_what_is_no_tensor_is_refused_with_its_cause(tmp_path):
    path, file = packages.identity(tmp_path / "model.ingot"), tmp_path / "x.npy"
    sound = saved(np.ones(3, np.float32))
    np.savez(archive := io.BytesIO(), x=np.ones(3))
    for contents, message in [
        (saved(np.ones(3)), "float64"),
        (saved(np.array([None]), allow_pickle=True), "pickled"),
        (saved(np.zeros(3, [("a", "f4")])), "structured"),
        (saved(np.array(["abc"])), "got '<U3'"),
        (saved(np.zeros(3, "V2")), "bfloat16"),
        (saved(np.ones(3, np.complex128)), "got '<c16'"),
        (archive.getvalue(), "zip archive"),
        (b"", "not a .npy file"),
        (b"1.0,2.0,3.0\n", "not a .npy file"),
        (sound[:-1], "truncated: expected 12 bytes of float32[3], got 11"),
        (sound[:40], "ends inside its header"),
        (sound + sound, "more than one array"),
        (sound.replace(b"NUMPY\1", b"NUMPY\4"), "got 4.0"),
        (sound.replace(b"False", b"\x1b[2J "), r"expected True or False, got '\x1b[2J"),
    ]:
        file.write_bytes(contents)
        done, _ = run(path, file)
        assert (done.returncode, message in done.stderr) == (4, True), done.stderr
