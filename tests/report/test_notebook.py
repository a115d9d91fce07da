import pickle
from dataclasses import asdict, replace
from unittest import mock

from gradcheck_cli.report.notebook import displayable
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import OpResult
from tests.report.samples import AWKWARD, WRONG, result, with_text_everywhere


def test_the_repr_is_one_short_line():
    assert repr(displayable(WRONG)) == (
        "<OpResult pad-swap: wrong-gradient/value. The gradient of image is off by 31% on its border.>"
    )
    assert str(displayable(result())) == "<OpResult op: pass. The gradient is right>"
    wordy = replace(WRONG, findings=[replace(WRONG.findings[0], summary="word\n" * 500)])
    assert len(repr(displayable(wordy))) < 160


def test_a_notebook_gets_the_report_with_its_figures_and_keeps_its_own_style():
    page = displayable(WRONG)._repr_html_()
    assert "off by 31%" in page and "<svg" in page
    assert "<style>.gradcheck-doctor {" in page and "body {" not in page and ":root" not in page


def test_users_text_stays_text():
    assert "<b>" not in displayable(with_text_everywhere(AWKWARD).ops[0])._repr_html_()


def test_ipython_gets_the_report_as_text():
    printer = mock.Mock()
    displayable(WRONG)._repr_pretty_(printer, False)
    printer.text.assert_called_once_with(displayable(WRONG).report())


def test_the_report_is_brief_unless_asked():
    shown = displayable(WRONG)
    assert shown.report(verbose=True) == op_section(WRONG, width=100, verbose=True)
    assert "verbose=True" in shown.report() and "where the errors lie" not in shown.report()


def test_it_is_still_a_plain_result():
    shown = pickle.loads(pickle.dumps(displayable(WRONG)))
    assert isinstance(shown, OpResult) and asdict(shown) == asdict(WRONG)
