"""CSV tables of boxes, as data sets ship them and as spreadsheets save them."""

import random

import pytest
from label_files import BOX, box_table, boxes, files, picture, said, text

from cst_d2.datasets.reading import read_labels
from cst_d2.utils.errors import UserError

HEADER = "image,class,xmin,ymin,xmax,ymax"


@pytest.fixture
def read(tmp_path):
    """Reads a table that lies beside images/a.jpg and images/b.jpg, each of 100 × 50."""
    for name in ("a.jpg", "b.jpg"):
        picture(tmp_path / "images" / name)
    return lambda content: read_labels(text(tmp_path / "boxes.csv", content))


@pytest.mark.parametrize(
    "content",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,cat,10,20,40,30",
        ",image_path,xmin,ymin,xmax,ymax,label\n0,/home/me/a.jpg,10.0,20.0,40.0,30.0,cat",
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\na,xclick,cat,1,0.1,0.4,0.4,0.6,-1",
        "image_names,cell_type,xmin,xmax,ymin,ymax\na.jpg,cat,10,40,20,30",
        "image_id,class_id,class_name,x_min,y_min,x_max,y_max\na,7,cat,10,20,40,30",
        "file,name,x0,y0,x1,y1\na.jpg,cat,10,20,40,30",
        "image,class,score,x1,y1,x2,y2\na.jpg,cat,0.9,10,20,40,30",
        "image,species,left,top,width,height\na.jpg,cat,10,20,30,10",
        "image,label,x_center,y_center,w,h\na.jpg,cat,0.25,0.5,0.3,0.2",
        "image,label,xmin,ymin,xmax,ymax,width,height\na.jpg,cat,10,20,40,30,30,10",
        "image,label,width,height,xmin,ymin,xmax,ymax\na.jpg,cat,200,100,20,40,80,60",
        'image,label,bbox_xywh\na.jpg,cat,"[10, 20, 30, 10]"',
    ],
)
def test_columns_are_known_by_their_usual_names(read, content):
    dataset = read(content)
    assert (boxes(dataset), dataset.classes, len(dataset.samples[0].objects)) == ([BOX], ["cat"], 1)
    assert bool(dataset.problems) == (",200," in content)  # those boxes are scaled to the image


@pytest.mark.parametrize(
    "content",
    [
        '\ufeff"Image","Class","X min (px)","Y min (px)","X max","Y max"\r\n"a.jpg","cat","10.5",20,40,30\r\n',
        "sep=;\nimage;class;xmin;ymin;xmax;ymax\na.jpg;cat;10,5;20;40;30",
        "Images\nMarch, 1\n\n\timage\tclass\txmin\tymin\txmax\tymax\t\t\n\ta.jpg\tcat\t10.5\t20\t40\t30\t\t\n\t\t",
        f'{HEADER},note\n,,,,,,\n{HEADER},note\n a.jpg , cat ,"10,5", 2e1, 40, 30,"two\nlines"\r',
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(read, content):
    dataset = read(content)
    assert (boxes(dataset), dataset.classes, dataset.problems) == ([(10.5, 20, 40, 30)], ["cat"], [])


def test_thousands_separators_are_read_or_refused_but_never_guessed(tmp_path):
    picture(tmp_path / "a.jpg", (1300, 8))
    header = HEADER.replace(",", ";")
    for content in (f'{HEADER}\na.jpg,cat,2.5,1,"1,234",7', f"{header}\na.jpg;cat;2,5;1;1.234;7"):
        assert boxes(read_labels(text(tmp_path / "a.csv", content))) == [(2.5, 1, 1234, 7)]
    with pytest.raises(UserError, match=r'a\.csv, line 2: the "\." in 1\.234 could mark decimals or thousands'):
        read_labels(text(tmp_path / "a.csv", f"{header}\na.jpg;cat;2;1;1.234;7"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("columns", "layout"),
    [("bbox", "corners"), ("bbox", "corner"), ("bbox", "centre"), ("x,y,w,h", "corner"), ("x,y,w,h", "centre")],
)
def test_an_unnamed_layout_is_told_by_the_images_and_said(read, columns, layout, seed):
    rng, rows, expected = random.Random(seed), [], []
    for _ in range(30):
        (x1, x2), (y1, y2) = (sorted(rng.sample(range(0, side + 1, 2), 2)) for side in (100, 50))
        expected.append((x1, y1, x2, y2))
        numbers = {
            "corners": [x1, y1, x2, y2],
            "corner": [x1, y1, x2 - x1, y2 - y1],
            "centre": [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
        }[layout]
        rows.append(f'a,cat,"{numbers}"' if columns == "bbox" else f"a,cat,{str(numbers)[1:-1]}")
    dataset = read("\n".join([f"image_id,label,{columns}", *rows]))
    assert boxes(dataset) == expected and "is read as" in said(dataset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('image,label,bbox\na.jpg,cat,"[10, 20, 40, 30]"', "ambiguous: bbox could be two corners.*bbox_xyxy"),
        ("image,label,x,y,width,height\na.jpg,cat,30,20,10,10", "ambiguous: x, y, width, height .*xmin and ymin"),
        (f'{HEADER},note\na.jpg,cat,10,20,40,30,"big\nb.jpg,cat,10,20,40,30,', "cannot be read: unexpected end"),
        ("image,label\na.jpg,cat", "lacks a column for the box"),
        ("a.jpg,10,20,40,30,cat", "lacks a column for the image"),
        (f"{HEADER},class\na.jpg,cat,10,20,40,30,dog", "several columns called class"),
        ("image,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,1,1,9,2,8,9,0,8", "rotated boxes"),
        (f"{HEADER},angle\na.jpg,cat,10,20,40,30,0.5", "line 2.*rotated"),
        (f"{HEADER}\na.jpg,cat,10,20,forty,30", 'line 2.*"forty" is not a number'),
    ],
)
def test_what_cannot_be_told_is_refused_with_the_cause(read, content, message):
    with pytest.raises(UserError, match=rf"boxes\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize("row", ["b.jpg", "b.jpg,,,,,", "b.jpg,No finding,NaN,NaN,NaN,NaN", "b.jpg,cat,0,0,0,0"])
def test_a_row_without_a_box_is_an_empty_image(read, row):
    dataset = read(f"{HEADER}\na.jpg,cat,10,20,40,30\n{row}")
    assert (len(dataset.samples), boxes(dataset), dataset.classes, dataset.problems) == (2, [BOX], ["cat"], [])


@pytest.mark.parametrize("row", ["b.jpg,cat,,,,", "b.jpg,cat,1,2,3,", "b.jpg,,1,2,3,4", "b.jpg,big,cat,1,2,3,4"])
def test_an_image_whose_only_row_is_faulty_is_not_background(read, tmp_path, row):
    dataset = read(f"{HEADER}\na.jpg,cat,10,20,40,30\n{row}")
    assert files(dataset, tmp_path) == ["images/a.jpg"]
    assert "line 3 cannot be read" in said(dataset) and "not background" in said(dataset)


def test_without_a_class_column_there_is_one_class_and_a_group_is_a_crowd(read):
    dataset = read("image,xmin,ymin,xmax,ymax,IsGroupOf\na.jpg,10,20,40,30,0\na.jpg,1,2,40,30,1")
    assert dataset.classes == ["object"] and "no column called class" in said(dataset)
    assert [annotation.crowd for annotation in dataset.samples[0].annotations] == [False, True]


def test_a_table_in_another_encoding_is_named(tmp_path):
    picture(tmp_path / "a.jpg")
    (tmp_path / "boxes.csv").write_text(f"{HEADER}\na.jpg,œuf,10,20,40,30", encoding="utf-16")
    with pytest.raises(UserError, match=r"boxes\.csv .*not UTF-8"):
        read_labels(tmp_path)


def test_tables_are_joined_only_if_each_is_about_an_image_of_its_own(tmp_path):
    for stem in "ab":
        box_table(tmp_path / f"{stem}.csv", [picture(tmp_path / f"{stem}.jpg").name])
    assert boxes(read_labels(tmp_path)) == [BOX, BOX]
    for names in (["a.jpg"], ["c.jpg", "d.jpg"]):
        box_table(tmp_path / "b.csv", names)
        with pytest.raises(UserError, match=r"Name one: a\.csv, b\.csv"):
            read_labels(tmp_path)
