"""Writes a sweep's results into a page, between two marks."""

import collections
import re
import textwrap

_BEGIN, _END = "<!-- results -->", "<!-- end of results -->"
_ROWS = {
    "match": "Every sample matches",
    "partly": "Some samples match, and the others are refused at export",
    "refused": "Refused at export",
    "rejected": "Exported, but the call raises `InputError`",
    "wrong": "Wrong answer",
    "crash": "Crash",
    "timeout": "Out of time",
    "no samples": "No sample to run",
}
# By the text of the refusal. The first that fits counts.
_FAMILIES = {
    "Matrix factorisations and solvers": r"aten\._?(linalg|cholesky|lu_|geqrf|ormqr|triangular)",
    "Complex numbers and FFTs": r"complex",
    "Sparse tensors": r"sparse|dense tensor",
    "Others": r"",
}
_NAMESPACES = ("nn.functional", "linalg", "masked", "signal.windows", "special")


def _item(label, names):
    listed = ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))
    return textwrap.fill(f"- **{label}** ({len(names)}): {listed}", 120, subsequent_indent="  ")


def runs(results):
    """The results for each dtype and kind of input."""
    groups = collections.defaultdict(list)
    for result in results:
        groups["{dtype}, {inputs}".format(**result)].append(result)
    return groups


def _counts(columns):
    yield f"| Entries | {' | '.join(f'{name} ({len(results)})' for name, results in columns.items())} |"
    yield "|---|" + "--:|" * len(columns)
    for status, label in _ROWS.items():
        cells = []
        for results in columns.values():
            count = sum(result["status"] == status for result in results)
            cells.append(f"{count} ({count / len(results):.1%})" if count else "0")
        yield f"| {label} | {' | '.join(cells)} |"


def _by_family(results):
    groups = {family: [] for family in _FAMILIES}
    for result in results:
        text = " ".join(sample["detail"] for sample in result["samples"])
        groups[next(family for family, pattern in _FAMILIES.items() if re.search(pattern, text))].append(result["op"])
    return [_item(family, names) for family, names in groups.items() if names]


def _by_namespace(results):
    groups = collections.defaultdict(list)
    for name in (result["op"] for result in results):
        space = next((space for space in _NAMESPACES if name.startswith(f"{space}.")), None)
        groups[f"torch.{space}" if space else "torch"].append(name.removeprefix(f"{space}."))
    return [_item(space, names) for space, names in sorted(groups.items())]


def _text(results):
    columns = runs(result for result in results if result["samples"] or result["inputs"] == "plain")
    fixed, dynamic = (columns.get(f"float32, {inputs}", []) for inputs in ("plain", "dynamic"))
    samples = [sample for result in results for sample in result["samples"] if sample["status"] == "match"]
    loose = sum(not sample["exact"] for sample in samples)
    yield "\n".join(_counts(columns))
    yield f"In all, {len(samples)} calls match, {loose} of them on shape and dtype alone."
    matching = {result["op"] for result in fixed if result["status"] == "match"}
    for status, label in [*_ROWS.items()][1:]:
        if found := [result for result in fixed if result["status"] == status]:
            yield f"### {label}\n\n" + "\n".join(_by_family(found))
    if found := [result for result in dynamic if result["op"] in matching and result["status"] != "match"]:
        yield "### Matches only at fixed sizes\n\n" + "\n".join(_by_namespace(found))
    yield f"### {_ROWS['match']}\n\n" + "\n".join(_by_namespace(r for r in fixed if r["op"] in matching))


def write(page, results):
    before, _, rest = page.read_text().partition(_BEGIN)
    page.write_text("\n\n".join([before + _BEGIN, *_text(results), _END + rest.partition(_END)[2]]))
