from rsic_jax.utils.cache import build_cache_entry


def test_cache_entry_is_rebuilt_only_if_a_file_is_missing(tmp_path):
    def build_entry():
        with build_cache_entry(tmp_path / "entry") as temporary_directory:
            if temporary_directory:
                (temporary_directory / "part").mkdir()
                (temporary_directory / "part/records").write_text("data")
        return bool(temporary_directory)

    assert (build_entry(), build_entry()) == (True, False)
    (tmp_path / "entry/part/records").unlink()
    assert (build_entry(), build_entry()) == (True, False)
