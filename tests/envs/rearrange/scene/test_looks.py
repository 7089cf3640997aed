import numpy as np
import pytest
import trimesh
from PIL import Image

from rollhouse.envs.rearrange.scene.habitat_export import write_object
from rollhouse.envs.rearrange.scene.looks import read_model
from rollhouse.envs.rearrange.scene.mesh import COLOUR, FINISH, Paint, box

TOP, BOTTOM = (200, 40, 120), (20, 160, 240)


def textured_post(folder, suffix, **material):
    """Twice as tall as wide, in glTF's frame, and wrapped in a picture of two bands."""
    post = trimesh.creation.box((1, 2, 1))
    bands = Image.fromarray(np.array([[TOP] * 4] * 32 + [[BOTTOM] * 4] * 32, np.uint8))
    paint = trimesh.visual.material.PBRMaterial(baseColorTexture=bands, **material)
    post.visual = trimesh.visual.TextureVisuals(post.vertices[:, :2] / (1.1, 2.2) + 0.5, paint)
    post.export(folder / f"post{suffix}")
    return read_model(folder / f"post{suffix}")


def colours_above_and_below(mesh):
    height, colours = mesh.corners[..., 2].mean(1), mesh.triangles[:, COLOUR:FINISH]
    return [np.unique(colours[side].round(), axis=0).tolist() for side in (height > 0.1, height < -0.1)]


@pytest.mark.parametrize("suffix", [".glb", ".gltf"])
def test_a_textured_model_stands_upright_in_its_textures_colours(tmp_path, suffix):
    mesh = textured_post(tmp_path, suffix)
    assert np.ptp(mesh.corners, axis=(0, 1)).tolist() == [1, 1, 2]
    assert colours_above_and_below(mesh) == [[[*TOP]], [[*BOTTOM]]]


def test_a_materials_colour_tints_its_texture(tmp_path):
    mesh = textured_post(tmp_path, ".glb", baseColorFactor=[1.0, 0.0, 0.2, 1.0])
    assert colours_above_and_below(mesh) == [[[200, 0, 58]], [[20, 0, 115]]]  # 0.2 ** (1 / 2.2) is 0.481


def test_an_exported_object_reads_back_with_its_shape_and_colour(tmp_path):
    write_object(tmp_path, "crate", box((0, 1, 2), (1, 3, 6), Paint(0xC08040)))
    mesh = read_model(tmp_path / "crate.glb")
    assert [mesh.corners.min((0, 1)).tolist(), mesh.corners.max((0, 1)).tolist()] == [[0, 1, 2], [1, 3, 6]]
    assert np.abs(mesh.triangles[:, COLOUR:FINISH] - (0xC0, 0x80, 0x40)).max() < 2
