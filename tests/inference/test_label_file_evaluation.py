import re

import pytest

from reglab.errors import Refusal

from harness import train_run


def test_labels_in_a_file_are_matched_by_name(run_command, color_run, write_images, tmp_path):
    write_images(tmp_path / "images", "red", 4)
    (file := tmp_path / "test.csv").write_text("id;colour\n0;red\n1;red\n2;Red\n3;blue\n")
    for arguments in ([tmp_path], [file], [tmp_path, "--split", "test"]):
        assert "4 samples  acc 0.7500" in run_command("evaluate", color_run.path, *arguments)
    file.write_text("id,colour\n0,red\n")
    with pytest.warns(UserWarning, match="3 images without a label"):
        run_command("evaluate", color_run.path, tmp_path)
    file.write_text("id,colour\n0,pink\n")
    with pytest.raises(Refusal, match="has the class 'pink'"):
        run_command("evaluate", color_run.path, tmp_path)


@pytest.mark.parametrize("target", ["size", "[a,b]"])
def test_run_options_select_the_targets(run_command, write_images, tmp_path, target):
    root = write_images(tmp_path / "images", "red", 30)
    splits = ["train"] * 20 + ["val"] * 5 + ["test"] * 5
    rows = [f"{i}.png,{i * 1.5},{i % 2},{i // 2 % 2},{name}" for i, name in enumerate(splits)]
    (root / "labels.csv").write_text("\n".join(["file,size,a,b,split", *rows]))
    data = ["data=image_folder", f"data.root='{root}'", "data.size=4", f"data.target={target}"]
    run = train_run(tmp_path / "out", *data, "data.group=false", "epochs=1", "accelerator=cpu")
    own, external = (
        re.search("5 samples.*", run_command("evaluate", run.path, *arguments))[0]
        for arguments in ([], [root, "--split", "test"])
    )
    assert own == external
