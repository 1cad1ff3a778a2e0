"""CSV files as spreadsheets save them, and names that survive being opened in one."""

import csv
import json

import pytest

from spaem.core.errors import InputError
from spaem.files import read_boxes, read_points, read_psa, write_table
from spaem.files.case_tables import CaseIdentity, match_rows_to_cases
from spaem.files.tables import read_table


def save_table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "text",
    [
        "case,psa\n007,4.5\nRené,12\n",
        "\ufeffCase,PSA\r\n007,4.5\r\n\r\n,\r\nRené,12",
        "case;psa\r007;4,5\rRené;12\r",
        "sep=;\nPSA values, 2024;;\n;;\n Patient ID ;Age;PSA (ng/mL)\n7;61;4,5\nrené ;70;12,0\n",
        'case\tpsa_ng_ml\t\n\'007\t4.5 ng/mL\t\n"René"\t1.2E+01\t\n',
        'psa,file\n"4,5",C:\\scans\\007.nii.gz\n12,Rene\u0301.nrrd\nn/a,other.nrrd\n',
        "case,psa\n007,4.5\nRené,12\nother,< 0.1\n",
    ],
)
def test_ways_that_spreadsheets_save_one_table(tmp_path, text):
    assert read_psa(save_table(tmp_path, text), ["007", "René", "other"]) == {"007": 4.5, "René": 12}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("case,psa\na,4,5\n", "line 2: more cells than headings"),
        ('case,psa\na,"1,234"\n', "line 2: 1,234 under psa may be thousands"),
        ("case;psa\nb;4,5\na;1.234\n", "line 3: 1.234 under psa may be thousands"),
        ("case,psa\na,04-May\n", "'04-May' under psa is not a number"),
        ("case,psa\na,1\nA,2\n", "line 3: a is listed twice"),
        ("case,psa,PSA\na,1,2\n", "two columns"),
        ("case,psa (ng/dL)\na,1\n", "must be in ng/mL"),
        ("case,age\na,61\n", "no line has the headings case, psa"),
        ("case,psa\nb,1\n", "lists none of the cases"),
        ("", "empty"),
    ],
)
def test_ambiguous_table_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"t\.csv.*{cause}"):
        read_psa(save_table(tmp_path, text), ["a"])


@pytest.mark.parametrize("cell", ["1,250.5", "1.250,5", "1\xa0250,5", "1250,500"])
def test_thousands_that_can_be_told_from_decimals(tmp_path, cell):
    assert read_psa(save_table(tmp_path, f"case;psa\na;{cell}\n"), ["a"]) == {"a": 1250.5}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused_with_the_remedy(tmp_path, encoding):
    with pytest.raises(InputError, match="as CSV UTF-8"):
        read_psa(save_table(tmp_path, "case,psa\nRené,4.5\n", encoding), ["René"])


@pytest.mark.parametrize(
    ("identifiers", "cases", "expected_rows"),
    [
        (["2024/17", "18"], ["17", "18"], {"18": 1}),
        (["2024\\17", "A-17", "17b", "1.7"], ["17"], {}),
        (["2024/17", "17"], ["2024/17", "2023/17"], {"2024/17": 0}),
        (["a-1"], ["a-1", "a_1"], {"a-1": 0}),
        (["A 1"], ["a-1", "a_1"], {}),
        (["17"], ["017", "0017"], {}),
        (["17", "018"], ["017", "018"], {"018": 1}),
        (["17"], ["17", "017"], {"17": 0}),
        (["site_a/17.nrrd"], ["site_b/17.nrrd"], {}),
        (["C:\\study\\site_a\\17.nrrd"], ["site_a/17.nrrd", "site_b/17.nrrd"], {"site_a/17.nrrd": 0}),
        (["17"], ["site_a/17.nrrd", "site_b/17.nrrd"], {}),
    ],
)
def test_identifier_matches_one_whole_case(tmp_path, identifiers, cases, expected_rows):
    rows = read_table(save_table(tmp_path, "\n".join(["case", *identifiers])), ["case"])
    identities = [CaseIdentity(case, tmp_path / case if case.endswith(".nrrd") else None) for case in cases]
    matches = match_rows_to_cases(rows, identities)
    assert {cases[index]: rows.index(row) for index, row in matches.items()} == expected_rows


def test_boxes_are_read_by_heading(tmp_path):
    path = save_table(tmp_path, "case;R0;R1;A0;A1;S0;S1\na;−1,5;4;-2;5;-3;6,125\nb;;;;;;\nc;1;2;3;4;5;\n")
    assert read_boxes(path, ["a", "b"]) == {"a": [-1.5, -2, -3, 4, 5, 6.125]}
    with pytest.raises(InputError, match="line 4: no number under s1"):
        read_boxes(path, ["c"])


def test_points_are_returned_in_ras(tmp_path):
    assert read_points(save_table(tmp_path, "r,a,s\n1,2,3\n")).tolist() == [[1, 2, 3]]
    assert read_points(save_table(tmp_path, "label,l,p,s\nF-1,-1,-2,3\n")).tolist() == [[1, 2, 3]]
    points = [{"position": [-1, -2, 3]}, {"position": "", "positionStatus": "undefined"}]
    (tmp_path / "F.mrk.json").write_text(
        json.dumps({"markups": [{"coordinateSystem": "LPS", "controlPoints": points}]})
    )
    assert read_points(tmp_path / "F.mrk.json").tolist() == [[1, 2, 3]]


def test_names_stay_text_and_measurements_stay_numbers(tmp_path):
    reinterpreted_names = [
        "=SUM(A1)",
        "+1",
        "-a",
        "@x",
        "007",
        "1E5",
        "2024-01-02",
        "3/4",
        "MAR1",
        "1-Sep",
        "TRUE",
        "12:30",
        "'a",
    ]
    plain_names = ["case01", "Müller, J", 'a "b"', "sub-01", "May"]
    write_table(tmp_path / "t.csv", [{"case": name, "error": -0.25} for name in reinterpreted_names + plain_names])
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    _, *lines = csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert lines == [[name, "-0.25"] for name in [f"'{name}" for name in reinterpreted_names] + plain_names]
    assert [
        row.get_text("case") for row in read_table(tmp_path / "t.csv", ["case"])
    ] == reinterpreted_names + plain_names
