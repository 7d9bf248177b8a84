"""Workload F in pypomp. Takes the precision (32 or 64) and the values as JSON; prints seconds and log-likelihood."""

import json
import sys
import time

import jax

jax.config.update("jax_enable_x64", sys.argv[1] == "64")

import jax.numpy as jnp  # noqa: E402
import pandas as pd  # noqa: E402
import pypomp  # noqa: E402


def rinit(theta_, key, covars, t0):
    return {"gut": 320.0, "level": 0.0}


@pypomp.vectorized
def rproc(X_, theta_, key, covars, t, dt):
    gut, level = X_["gut"], X_["level"]
    noise = theta_["sigma"] * level * jnp.sqrt(dt) * jax.random.normal(key, gut.shape, gut.dtype)
    return {"gut": gut - 1.5 * gut * dt, "level": level + (1.5 * gut - 25 * level / (4 + abs(level))) / 32 * dt + noise}


def dmeas(Y_, X_, theta_, covars, t):
    return jax.scipy.stats.norm.logpdf(Y_["y"], X_["level"], jnp.sqrt(0.04 + 0.01 * X_["level"] ** 2))


times, values = json.loads(sys.argv[2])
theta = pypomp.PompParameters({"sigma": 0.1})
model = pypomp.Pomp(
    pd.DataFrame({"y": values}, times), theta, ["gut", "level"], 0.0, rinit, rproc, dmeas=dmeas, dt=0.05
)
seconds = []
for seed in range(8):
    began = time.process_time()
    model.pfilter(10_000, key=jax.random.key(seed))
    value = float(model.results()["logLik"].iloc[0])
    seconds.append(time.process_time() - began)
print(json.dumps([min(seconds), value]))
