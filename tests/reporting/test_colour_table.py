from edgeseg.reporting.colour_table import format_colour_tables


def test_both_tables_have_one_line_for_each_label_in_the_preview_colours():
    tables = format_colour_tables({"left kidney": 7, 'a "b"\n1': 2})
    slicer, itksnap = (
        [line for line in tables[name].splitlines() if not line.startswith("#")]
        for name in ("labels.ctbl", "labels_itksnap.txt")
    )
    assert tables["labels.ctbl"].startswith("# Color table file")
    assert slicer == ["0 Background 0 0 0 0", "2 a_'b'_1 0 190 255 255", "7 left_kidney 255 200 0 255"]
    assert itksnap[1:] == ["2 0 190 255 1 1 1 \"a 'b' 1\"", '7 255 200 0 1 1 1 "left kidney"']
