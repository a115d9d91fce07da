import pytest

from gradcheck_cli.explain import explain_log, explain_text
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.signatures import SIGNATURES
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.model import label
from tests.explain import logs
from tests.explain.logs import AGREEING, HALVED, KNOWN, MISMATCH, NOT_REENTRANT, WARNING


@pytest.mark.parametrize(("text", "symptom", "expected"), KNOWN.values(), ids=KNOWN)
def test_known_messages(text, symptom, expected):
    (failure,) = explain_text(text)
    assert (failure.symptom, label(failure), failure.count) == (symptom, expected, 1)


@pytest.mark.parametrize("signature", SIGNATURES, ids=lambda signature: signature.summary)
def test_every_signature_is_well_formed(signature):
    for pattern in signature.patterns + signature.traces:
        assert Log("nothing to see").first(pattern) is None
    if signature.guess.cause:
        assert entry_for(signature.guess.verdict, signature.guess.cause)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (AGREEING, {"eps": 1e-3, "atol": 1e-4, "rtol": 1e-2}),
        (logs.CHAINER, {"eps": 1e-3, "atol": 5e-4, "rtol": 5e-3}),
        (logs.MXNET, {"eps": 1e-3, "atol": 1e-4, "rtol": 1e-2}),
        (logs.JAX, {"atol": 2e-3, "rtol": 2e-3}),
        (logs.PADDLE, {"rtol": 5e-3}),
        (AGREEING + "I then tried gradcheck(f, x, atol=0.5)", {"eps": 1e-3, "atol": 1e-4, "rtol": 1e-2}),
        (MISMATCH + "My call: gradcheck(f, x, atol=0.5)", {"atol": 0.5}),
        ("def gradcheck(func, inputs, eps=1e-6, atol=1e-5):\n" + MISMATCH, {}),
        ("layer = LayerNorm((4, 4), eps=1e-5)\n" + MISMATCH, {}),
        ("___ test_a ___\ngradcheck(f, x, eps=0.1)\n___ test_b ___\n" + MISMATCH, {}),
        ("eps = 1e-06, atol = 0.001\n" + MISMATCH, {"eps": 1e-6, "atol": 1e-3}),
        ("gradcheck(f, x, eps=0, atol=inf, rtol=nan)\n" + MISMATCH, {}),
    ],
)
def test_settings_are_those_of_the_failing_check(text, settings):
    assert explain_text(text)[0].setup.settings == settings


@pytest.mark.parametrize(
    "text",
    [
        "",
        "12 passed in 3.1s",
        WARNING + "gradcheck: True",
        "========= ERROR SUMMARY: 0 errors",
        "It runs with no illegal memory access and no segfault.",
        '    if not reentrant:\n        raise GradcheckError(\n            "Backward is not reentrant, "',
        '>     if not same:\n>         raise GradcheckError("backward not multiplied by grad_output")',
        "with self.assertRaisesRegex(RuntimeError, 'Jacobian mismatch for output 0'):",
        'with pytest.raises(RuntimeError, match="CUDA error: device-side assert triggered"):',
        'except RuntimeError as e:\n    if "out of memory" in str(e):',
        "FAIL: test_forward\nAssertionError: Tensor-likes are not close!",
    ],
)
def test_no_failure(text):
    assert explain_text(text) == []


def test_a_warning_alone_gets_a_note():
    (note,) = explain_log(WARNING).notes
    assert "only a warning" in note.claim


@pytest.mark.parametrize("pointer", [">   ", "--> 81", 'File "gradcheck.py", line 81, in check\n'])
def test_of_a_listing_only_the_line_pointed_at_was_raised(pointer):
    listing = f"""
        if not sizes_ok:
            raise GradcheckError("Analytical gradient has incorrect size")
        if not reentrant:
{pointer}        raise GradcheckError("Backward is not reentrant, i.e., running backward with "
    """
    assert [failure.symptom for failure in explain_text(listing)] == ["not-reentrant"]


def test_repeats_are_counted_and_the_root_cause_comes_first():
    text = AGREEING * 3 + NOT_REENTRANT * 2 + "RuntimeError: CUDA error: misaligned address"
    assert [(failure.symptom, failure.count) for failure in explain_text(text)] == [
        ("illegal-access", 1),
        ("not-reentrant", 2),
        ("jacobian-mismatch", 3),
    ]


def test_mismatches_differ_by_their_indices_and_their_numbers():
    failures = explain_text(AGREEING + HALVED + HALVED.replace("input 1", "input 2"))
    assert [(failure.input_index, failure.verdict) for failure in failures] == [
        (1, "precision"),
        (1, "wrong-gradient"),
        (2, "wrong-gradient"),
    ]


def test_pytests_summary_is_no_second_failure():
    (failure,) = explain_text(
        HALVED + "FAILED test_warp.py::test_grad - torch.autograd.gradcheck." + MISMATCH
    )
    assert (failure.count, failure.verdict) == (1, "wrong-gradient")


def test_a_shortened_summary_adds_to_no_count():
    summary = "FAILED test_warp.py::test_grad - GradcheckError: Jacobian mismatch for output 0 with...\n"
    assert [failure.count for failure in explain_text(HALVED + AGREEING + 2 * summary)] == [1, 1]


def test_a_failed_launch_in_another_test_excuses_nothing():
    text = "___ test_a ___\nerror in blur: invalid device function\n___ test_b ___\n" + HALVED
    assert [label(failure) for failure in explain_text(text)] == ["error/launch", "wrong-gradient/value"]


def test_evidence_quotes_its_lines_by_number():
    (failure,) = explain_text("\n\n" + HALVED)
    quotes = [quote for clue in failure.evidence for quote in clue.quotes]
    assert [quote.line for quote in quotes] == [3, 4, 6]
    assert "0.4122" in quotes[2].text


def test_a_sanitizers_source_line_is_pointed_out():
    assert "scatter.cu:41" in explain_text(logs.SANITIZER)[0].evidence[-1].claim


def test_remedies_are_the_catalogs():
    assert entry_for("precision", "kink").remedy in explain_text(AGREEING)[0].next_steps


def test_a_number_that_is_cut_off_is_not_compared():
    for length in range(AGREEING.index("analytical:"), len(AGREEING)):
        assert explain_text(AGREEING[:length])[0].verdict == "precision"


@pytest.mark.parametrize(
    "text",
    [
        logs.SANITIZER.replace("Address 0x7f00aa000400", "Address 0x00000000"),
        logs.SANITIZER.replace("Address 0x7f00aa000400", "Access to 0x1c"),
        "Memory access fault by GPU node-2 (Agent handle: 0x55d0c2a1) on address (nil).",
        "==7==ERROR: AddressSanitizer: SEGV on unknown address 0x000000000000 (pc 0x7f10 bp 0x0)",
        "==7== Invalid read of size 8\n==7==  Address 0x0 is not stack'd, malloc'd or (recently) free'd",
        "python[812]: segfault at 0 ip 00007f3a sp 00007ffc error 4",
        "Caught signal 11 (Segmentation fault: address not mapped to object at address (nil))",
        "OSError: exception: access violation reading 0x0000000000000000",
    ],
)
def test_an_access_at_address_zero_is_a_null_pointer(text):
    (failure,) = explain_text(text)
    assert (label(failure), failure.summary) == ("memory/crash", "A null pointer was followed.")


def test_offset_zero_of_shared_memory_is_no_null_pointer():
    text = logs.SANITIZER.replace("global", "shared").replace("0x7f00aa000400", "0x400")
    assert label(explain_text(text)[0]) == "memory/out-of-bounds"


def test_a_null_pointer_does_not_hide_an_overrun():
    text = logs.SANITIZER.replace("0x7f00aa000400", "0x0") + logs.SANITIZER
    assert [failure.cause for failure in explain_text(text)] == ["crash", "out-of-bounds"]
