from foreseg.runtime.paths import without_folders


def test_a_page_s_text_keeps_no_folder_above_the_data(tmp_path):
    (data := tmp_path / "my home" / "data").mkdir(parents=True)
    text = f"{data}/masks/a.png and/or {data.parent}/names.txt: 3 / 4 of {data}, not {data}2."
    shown = "data/masks/a.png and/or names.txt: 3 / 4 of data, not data2."
    assert without_folders(text, str(data)) == shown
