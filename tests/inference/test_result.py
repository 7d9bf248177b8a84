"""What a fit shows of itself."""

import numpy as np
import pytest

import pkfilter as pk


@pytest.fixture(scope="module")
def fit():
    data = pk.datasets.theophylline()
    model = pk.compartment_model(1, "oral", noise="additive", error="additive", data=data)
    return pk.fit(model, data, fixed={"omega_v": 0.13}, seed=1)


def test_the_table_says_why_an_error_is_missing(fit):
    assert fit.table["note"][fit.table["se"].isna()].to_dict() == {"omega_v": "fixed", "sigma": "on its bound"}
    assert fit.table.loc["cl", "rse"] == fit.se["cl"] / fit.params["cl"]
    assert "on its bound" in fit._repr_html_()


def test_correlations_leave_out_what_has_no_error(fit):
    assert fit.corr.index.tolist() == ["ka", "omega_ka", "cl", "omega_cl", "v", "add_sd"]
    assert np.diag(fit.corr) == pytest.approx(1)
    assert fit.corr.loc["cl", "v"] * fit.se["cl"] * fit.se["v"] == pytest.approx(fit.cov.loc["cl", "v"])


def test_the_plot_has_a_panel_for_each_subject(fit):
    assert len(fit.plot([2, 5]).axes) == 2
