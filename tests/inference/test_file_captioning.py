from rsic_jax.inference.file_captioning import find_images


def test_linked_directories_are_searched_once(tmp_path):
    for name in "root", "target":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
    (tmp_path / "root/link").symlink_to(tmp_path / "target")
    (tmp_path / "target/back").symlink_to(tmp_path / "root")
    assert find_images([tmp_path / "root"]) == [
        tmp_path / "root/1.png",
        tmp_path / "root/link/1.png",
    ]
