"""Loading strategy files: encodings, inheritance, error messages and limits."""

from pathlib import Path

import pytest

import autostrategy_configs
from autostrategy.errors import StrategyError
from autostrategy.strategy import Strategy

YAML = "# é\nsharding:\n  stage: 2\namp:\n  enable: true\n  level: o2\n  incr_every_n_steps: 2000\n"
JSON = '\t{\n\t"sharding":\t{"stage": 2},\n\t"amp": {"enable":true, "level": "o2", "incr_every_n_steps": 2e3}\n}'
EXPECTED = {"amp.enable": True, "amp.level": "o2", "amp.incr_every_n_steps": 2000, "sharding.stage": 2}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="s.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def refusal(name):
    with pytest.raises(StrategyError) as caught:
        Strategy(name)
    return str(caught.value)


SAVED_AS = {
    "plain": YAML,
    "bom": YAML.encode("utf-8-sig"),
    "crlf": YAML.replace("\n", "\r\n"),
    "utf-16": YAML.encode("utf-16"),
    "utf-16 without a mark": YAML.encode("utf-16-be"),
    "gbk comment": YAML.replace("é", "分片").encode("gbk"),
    "no-break spaces": YAML.replace(" ", "\xa0"),
    "loose values": YAML.replace("o2", "O2").replace("2000", "2e3").replace(": 2\n", ': "2"\n'),
    "quoted boolean": YAML.replace("true", '"True"'),
    "leading zero": YAML.replace("2000", "02000"),
    "empty section": YAML + "pipeline:\nmesh: {}\n",
    "document marks": f"---\n{YAML}---\n",
    "merge key": YAML.replace("enable: true", "<<: {enable: on, level: o1}"),
    "json": JSON,
    "json with comments": "// ours\n" + JSON.replace("{", '{"$schema": "http://a/b", /* c */', 1),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(form):
    assert Strategy(write(SAVED_AS[form])).changed() == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "{}"])
def test_an_empty_file_is_the_default(text):
    assert Strategy(write(text)) == Strategy()


def test_a_file_of_no_bytes_gets_a_note():
    assert Strategy(write("")).notes == ("s.yaml: the file is empty, so this is the default strategy",)
    assert not Strategy(write("# the defaults\n")).notes


def test_text_is_not_mistaken_for_another_type():
    text = "compression_training: {sparse_pruning: {shared_parameters: {block_pattern: 2:4}}}\n"
    strategy = Strategy(write(text + "profiler: {trace_path: 2024-01-02}\nqat: {not_quant_pattern: [no]}"))
    assert list(strategy.changed().values()) == [["no"], "2:4", "2024-01-02"]
    assert Strategy(write('{"profiler": {"trace_path": "\\ud83d\\ude00"}}')).profiler.trace_path == "😀"


def test_aliases_give_separate_lists():
    strategy = Strategy(write("recompute: {checkpoints: &a [fc]}\nqat: {not_quant_pattern: *a}"))
    strategy.recompute.checkpoints.append("head")
    assert strategy.qat.not_quant_pattern == ["fc"]


def test_all_problems_are_reported_at_once_with_their_lines():
    text = """\
sharding:
  stgae: 2
  degree: 2
  degree: 4
amp:
  level: o4
recompute:
  no_recompute_segments:
    - 0
    - first
pipeline: true
tuning:
  profile_start_step: 3
"""
    assert refusal(write(text)).splitlines() == [
        's.yaml:2: sharding.stgae: unknown field; did you mean "stage"?',
        "s.yaml:4: sharding.degree: duplicate key, first set on line 3; keep only one",
        's.yaml:6: amp.level: expected one of o1, o2, o3, got "o4"',
        's.yaml:10: recompute.no_recompute_segments: expected a list of integers >= 0, got "first" in the list',
        's.yaml:11: pipeline: expected fields such as "enable: ...", got true',
        "s.yaml:13: tuning.profile_start_step: comes after profile_end_step (1); raise that to 3 or more",
    ]


def test_a_refused_value_sets_off_no_rule():
    text = "sharding: {enable: true, stage: three}\noffload: {param: {device: cpu}}"
    assert refusal(write(text)) == 's.yaml:1: sharding.stage: expected an integer >= 1 and <= 3, got "three"'


def test_where_follows_the_last_assignment():
    strategy = Strategy(write(YAML))
    assert Strategy(strategy).where("sharding.stage") == "s.yaml:3: sharding.stage"
    assert strategy.where("sharding.degree") == "sharding.degree"
    strategy.sharding.stage = 3
    assert strategy.where("sharding.stage") == "sharding.stage"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 99))
UNREADABLE = {
    "s.yaml:2: not valid YAML or JSON.*indent with spaces": "amp:\n\tenable: true\n",
    "s.yaml:1: not valid YAML or JSON.*put quotes around": "qat: {not_quant_pattern: [*]}",
    "s.yaml:1: not valid YAML or JSON.*Markdown fence": "```yaml\nseed: 1\n```\n",
    "s.yaml:1: not valid YAML or JSON": '{"amp": {"enable": true',
    "s.yaml:1: the tag !!python/object/apply:os.mkdir is not": "seed: !!python/object/apply:os.mkdir [made]",
    "s.yaml:2: a second document": "seed: 1\n---\nseed: 2\n",
    "s.yaml:1: expected fields such as": "- seed\n",
    "s.yaml:1: this text is not UTF-8": "profiler: {trace_path: é.json}".encode("cp1252"),
    "s.yaml:2: holds an unprintable character": "seed: 1\n\x01",
    "s.yaml:1: offload.param.device: expected one of.*got no value": "offload: {param: {device: }}",
    "s.yaml:1: seed: expected an integer": "seed: " + "9" * 5000,
    "s.yaml: larger than 1 MiB": "#" * (2**20 + 1),
    "s.yaml:1: nested more than 32 levels": "[" * 500_000,
    "s.yaml:32: nested more than 32 levels": ALIAS_CHAIN,
    "over 20000 values": ALIASES,
    "names no finished anchor": "amp: &a {level: *a}",
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_unreadable_files(message):
    with pytest.raises(StrategyError, match=message):
        Strategy(write(UNREADABLE[message]))
    assert not Path("made").exists()


def test_bases_merge_in_order_from_their_own_folders():
    write("seed: 1\nsharding: {stage: 2, degree: 2}\namp: {custom_black_list: [exp]}", "lib/root.yaml")
    write("_base_: root.yaml\nsharding: {degree: 4}", "lib/first.yaml")
    write('{"seed": 2}', "second.json")
    strategy = Strategy(write("_base_: [lib/first.yaml, second.json]\nsharding:\namp: {custom_black_list: [sum]}"))
    expected = {"seed": 2, "amp.custom_black_list": ["sum"], "sharding.stage": 2, "sharding.degree": 4}
    assert strategy.changed() == expected
    assert strategy.where("sharding.stage") == "lib/root.yaml:2: sharding.stage"
    assert Strategy({"_base_": "s.yaml"}) == strategy


def test_a_base_need_not_be_complete():
    write("offload: {param: {device: cpu}}", "base.yaml")
    assert Strategy(write("_base_: base.yaml\nsharding: {enable: true, stage: 3}")).offload.param.device == "cpu"


def test_bad_bases(monkeypatch):
    monkeypatch.setattr(autostrategy_configs, "__path__", ["no-presets"])
    write("seed: 1\n_base_: s.yaml", "b.yaml")
    assert refusal(write("_base_:\n- b.yaml\n- absent.yaml\n- 3")).splitlines() == [
        "s.yaml:3: _base_: absent.yaml: no such file",
        "s.yaml:4: _base_: expected a path or a preset's name, or a list of them",
        "b.yaml:2: _base_: inheritance cycle s.yaml -> b.yaml -> s.yaml; remove one of these links",
    ]


def test_runaway_inheritance():
    write("", "30.yaml")
    for level in range(30):
        write(f"_base_: [{level + 1}.yaml, {level + 1}.yaml]", f"{level}.yaml")
    assert "more than 100 files" in refusal("0.yaml")


def test_presets(tmp_path, monkeypatch):
    write("sharding: {stage: 2}", "presets/zero2.yaml")
    monkeypatch.setattr(autostrategy_configs, "__path__", [str(tmp_path / "presets")])
    assert Strategy("zero2").sharding.stage == 2
    assert Strategy(write("_base_: zero2\nseed: 1")).changed() == {"seed": 1, "sharding.stage": 2}
    assert refusal("zero9") == "zero9: no such file; did you mean the preset zero2?"
    assert refusal("presets").startswith("presets: is a folder")
    assert Strategy(write("seed: 5", "zero2")).changed() == {"seed": 5}
