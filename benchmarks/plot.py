"""Draw the README's plot from the README's table."""

import re

import matplotlib as mpl
from harness import HERE
from matplotlib.figure import Figure

mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
readme = (HERE.parent / "README.md").read_text()
dense = float(re.search(r"dense model scores ([\d.]+)", readme)[1])
rows = re.findall(r"\| (\d+) MB \| ([\d.]+) \| (\d+) MB \| ([\d.]+) \|", readme)
columns = [list(map(float, column)) for column in zip(*rows, strict=True)]
axes = (figure := Figure((6.4, 3.4), layout="constrained")).subplots()
axes.plot(*columns[2:], "s-", color="tab:orange", label="llama-quantize, at its best")
axes.plot(*columns[:2], "o-", color="tab:blue", label="sparsexpert compress")
axes.axhline(dense, color="grey", linestyle=":", label="dense")
axes.set(xlabel="MB", ylabel="Perplexity (lower is better)", title="SmolLM2-135M on health text")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(HERE.parent / "docs/quality-against-size.svg", metadata={"Date": None, "Creator": None})
