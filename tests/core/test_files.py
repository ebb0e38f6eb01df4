import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from fresh_process import run_python
from random_networks import BOTH, assert_same_part, normal, random_map, random_network

import leanlstm
from leanlstm.core import PRECISIONS, Affine, maps_of, reference
from leanlstm.core.files import MODEL, Archive, read_archive, write_archive
from leanlstm.core.format.container import FormatError, checksum
from leanlstm.core.maps.detector import share_at_four_bits

VERSION_1 = Path(__file__).parents[1] / "data" / "version-1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small(rng, path):
    """An archive that has been written to `path`."""
    network = random_network(rng, 2, 2, 1, precision="int8")
    archive = Archive({"lstm": network}, {"count": np.array([3, 4], np.int32)}, {"note": 1.5})
    write_archive(archive, path)
    return archive


def assert_same_archive(found, expected):
    assert (list(found.parts), list(found.tensors)) == (list(expected.parts), list(expected.tensors))
    assert found.notes == expected.notes
    for name, part in expected.parts.items():
        assert_same_part(found.parts[name], part)
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name], tensor, strict=True)


def rewrite(path, edit=lambda manifest: None, **changes):
    """Changes a file as another writer might, with a checksum that holds."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays, manifest = safetensors.numpy.load(path.read_bytes()), json.loads(metadata["manifest"])
    edit(manifest)
    text = json.dumps(manifest)
    metadata |= {"manifest": text, "sha256": checksum(text, arrays), **changes}
    path.write_bytes(safetensors.numpy.save(arrays, metadata))


def test_everything_comes_back(rng, path):
    parts = {
        "": random_network(rng, precision=PRECISIONS, directions=BOTH, projection=4, ranks=(None, 3)),
        "head": Affine(random_map(rng, 4, 3, "int8", rank=2), normal(rng, 4)),
        "déjà/vu.0": Affine(random_map(rng, 4, 3, "float16")),
    }
    tensors = {
        "scalar": np.array(7),
        "empty": np.zeros((0, 3), np.float16),
        "flags": np.array([True, False]),
        "strided": normal(rng, 4, 6).T[::2],
        "expanded": np.broadcast_to(np.uint8(3), (2, 2)),
        "unbounded": np.array([np.nan, -np.inf]),
        "__metadata__": np.ones(1),
        "": np.ones(2),
    }
    archive = Archive(parts, tensors, {"nested": {"list": [1, 2.5, None, "é"]}})
    write_archive(archive, path)
    found = read_archive(str(path))
    assert_same_archive(found, archive)
    assert all(tensor.flags.writeable for tensor in found.tensors.values())


def test_byte_order_does_not_change_numbers(path):
    write_archive(Archive({}, {"big": np.array([1.5, 2], ">f4")}), path)
    assert read_archive(path).tensors["big"].tolist() == [1.5, 2]


def test_a_file_of_version_1_opens_for_ever():
    archive = read_archive(VERSION_1)
    network, head = archive.parts["lstm"], archive.parts["head"]
    precisions = {factor.precision for found in maps_of(network).values() for factor in found.factors}
    assert precisions == {"float32", "float16", "int8"}
    assert network.takes_projection(1)
    assert network.layers[1][0].recurrent.by_gate
    assert network.layers[0][0].input.table.shape == (2, 2)
    assert head.preview.exact == 1
    y, _ = reference.run(network, np.array([[[1, -0.5]], [[0.25, 2]]]))
    expected = [-0.06154396, 0.51812237, -0.03598077, 0.55580068]
    np.testing.assert_allclose(reference.apply_affine(head, y).ravel(), expected, atol=1e-7)
    assert archive.tensors["steps"].tolist() == [1, 2, 3]
    assert archive.notes == {"written by": "0.1.0"}


def test_a_narrow_sparse_h_lstm_of_version_1_opens_for_ever():
    network = read_archive(VERSION_1.with_stem("version-1-pruned")).parts[""]
    assert network.layers[0][0].input.density == 0.75
    y, _ = reference.run(network, np.linspace(-1, 1, 12).reshape(2, 1, 6))
    np.testing.assert_allclose(y.ravel(), [0.24491381, 0.0, 0.02200513, 0.20427763, 0.0, 0.03165579], atol=1e-7)


def test_int4_and_dynamic_precision_of_version_1_open_for_ever():
    network = read_archive(VERSION_1.with_stem("version-1-four-bits")).parts[""]
    assert [each.factors[0].precision for each in maps_of(network).values()] == ["int4", "dynamic", "int4", "float32"]
    y, _ = reference.run(network, np.linspace(-1, 1, 175).reshape(5, 1, 35))
    np.testing.assert_allclose(y[-1, 0], [0.09068727, 0.02457109], atol=1e-7)


def test_two_planes_open_for_ever():
    archive = read_archive(VERSION_1.with_stem("version-1-two-planes"))
    y, state = reference.run(archive.parts[""], archive.tensors["x"])
    np.testing.assert_allclose(y, archive.tensors["y"], atol=1e-6)
    assert 0 < share_at_four_bits(state.detector) < 1


@pytest.mark.parametrize(
    ("change", "message"), [({"kind": "dense"}, "plane"), ({"inputs": 19}, "of one shape"), ({"scales": 1}, "lacks")]
)
def test_planes_that_do_not_belong_together_are_refused(path, change, message):
    path.write_bytes(VERSION_1.with_stem("version-1-two-planes").read_bytes())
    rewrite(path, lambda manifest: manifest["parts"][""]["layers"][0][0]["recurrent"][0]["residual"].update(change))
    with pytest.raises(FormatError, match=message):
        read_archive(path)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("input", {"shape": [200, 6]}, "needs a bit for each"),
        ("input", {"shape": [20, 5]}, "weights outside its shape"),
        ("input", {"shape": [20, 6.0]}, "two positive numbers"),
        ("gate", {"gates": 1}, "true or false"),
        ("units", {"width": 2}, "must rise, and lie from 0 to 1"),
    ],
)
def test_blocks_and_units_that_do_not_add_up_are_refused(path, field, change, message):
    def edit(manifest):
        entry = manifest["parts"][""]["layers"][0][0][field]
        (entry if field == "units" else entry[0]).update(change)

    path.write_bytes(VERSION_1.with_stem("version-1-pruned").read_bytes())
    rewrite(path, edit)
    with pytest.raises(FormatError, match=message):
        read_archive(path)


def test_a_single_byte_in_place_of_sparse_values_is_refused(path):
    with VERSION_1.with_stem("version-1-pruned").open("rb") as file:
        manifest, arrays = MODEL.unseal(file)
    arrays[manifest["parts"][""]["layers"][0][0]["input"][0]["values"]] = np.array(7, np.uint8)
    path.write_bytes(MODEL.seal(json.dumps(manifest), arrays))
    with pytest.raises(FormatError, match=r"cannot have values of \(\)"):
        read_archive(path)


def test_reading_needs_no_torch():
    code = """
        import sys
        from leanlstm.core.files import read_archive
        print(list(read_archive(sys.argv[1]).parts), "torch" in sys.modules)
    """
    assert run_python(code, VERSION_1).strip() == "['lstm', 'head'] False"


def test_every_truncation_and_extension_is_refused(small, path):
    content = path.read_bytes()
    for damaged in [content[:size] for size in range(len(content))] + [content + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(FormatError, match=r"model\.safetensors"):
            read_archive(path)


@pytest.mark.parametrize("bits", [0x01, 0x20, 0xFF])
def test_every_changed_byte_is_refused_or_harmless(small, path, bits):
    content, harmless = path.read_bytes(), 0
    for position, byte in enumerate(content):
        path.write_bytes(content[:position] + bytes([byte ^ bits]) + content[position + 1 :])
        try:
            found = read_archive(path)
        except FormatError:
            continue
        assert_same_archive(found, small)
        harmless += 1
    assert harmless < 8  # only the header's padding could be


@pytest.mark.parametrize("change", [lambda array: array.view(np.float32), lambda array: array.reshape(1, 2)])
def test_the_checksum_covers_types_and_shapes(small, path, change):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load(path.read_bytes())
    path.write_bytes(safetensors.numpy.save({**arrays, "tensors/count": change(arrays["tensors/count"])}, metadata))
    with pytest.raises(FormatError, match="checksum"):
        read_archive(path)


def test_a_newer_version_asks_for_an_upgrade(small, path):
    rewrite(path, version="2")
    with pytest.raises(FormatError, match="version 2, newer than version 1; upgrade"):
        read_archive(path)


def first_cell(manifest):
    return manifest["parts"]["lstm"]["layers"][0][0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: first_cell(m)["input"][0].update(kind="tiled"), "part 'lstm', a factor .* unknown kind 'tiled'"),
        (lambda m: first_cell(m)["input"][0].update(kind="banded"), "only the last factor .* can have bands"),
        (lambda m: first_cell(m)["input"][0].update(groups=32), "unknown field 'groups'"),
        (lambda m: first_cell(m).update(peepholes="p"), "unknown field 'peepholes'"),
        (lambda m: m["parts"]["lstm"].update(kind="gru"), "unknown kind 'gru'"),
        (lambda m: m.update(extras={}), "unknown field 'extras'"),
        (lambda m: first_cell(m).pop("bias"), "lacks the field 'bias'"),
        (lambda m: first_cell(m).update(bias="gone"), "tensor 'gone'"),
        (lambda m: first_cell(m).update(bias="tensors/count"), "bias must be .* float32"),
        (lambda m: first_cell(m).update(reverse="no"), "true or false"),
        (lambda m: m["parts"]["lstm"].update(layers=3), "part 'lstm'"),
        (lambda m: m.update(parts=[]), "'parts' must be a JSON object"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(small, path, edit, message):
    rewrite(path, edit)
    with pytest.raises(FormatError, match=message):
        read_archive(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "not one that leanlstm wrote"),
        (lambda path: path.write_bytes(pickle.dumps({"w": 1})), "pickle"),
        (lambda path: zipfile.ZipFile(path, "w").writestr("data.pkl", ""), "torch.save"),
        (lambda path: path.write_text("Some other file"), "not a safetensors file"),
        (Path.touch, "empty"),
        (Path.mkdir, "directory"),
    ],
)
def test_other_files_are_told_apart(path, make, message):
    make(path)
    with pytest.raises(FormatError, match=f"safetensors: .*{message}"):
        read_archive(path)


def test_a_missing_file_is_the_usual_error(path):
    with pytest.raises(FileNotFoundError):
        read_archive(path)


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (Archive({"lstm": "weights"}), "'lstm' to str"),
        (Archive({}, {"names": np.array(["a"], object)}), "names must be a NumPy array"),
        (Archive({}, notes={"when": object()}), "notes cannot be saved"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(small, path, archive, message):
    with pytest.raises(TypeError, match=message):
        write_archive(archive, path)
    assert_same_archive(read_archive(path), small)


@pytest.mark.parametrize("content", [b"\0" * 100_000, "{ }" * 100_000, 3])
def test_content_in_place_of_a_path_is_refused_briefly(content):
    readers = leanlstm.load, leanlstm.Plan.load, leanlstm.Plan({}).save
    for function in readers:
        with pytest.raises((TypeError, ValueError), match=r"^[^\n]{1,40}path[^\n]{1,100}$"):
            function(content)
