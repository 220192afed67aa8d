"""What all commands say about a mistake on the command line."""

from harness import DEMO, refusal, report


def test_a_mistyped_command_gets_a_suggestion():
    assert "did you mean 'inspect'" in refusal("inpsect", DEMO)


def test_a_mistyped_flag_gets_a_suggestion():
    assert "did you mean '--world-size'" in refusal("plan", DEMO, "--worldsize", 2)


def test_a_bad_value_is_told_what_the_flag_takes():
    assert "--memory takes a size" in refusal("inspect", DEMO, "--memory", "lots")


def test_a_mistake_under_json_gets_a_document():
    assert "no such file" in report("inspect", "nowhere", status=2)["error"]["message"]
    assert "CKPT is required" in report("inspect", status=2)["error"]["message"]
