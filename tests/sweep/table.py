"""The sweep's results, as docs/reference/models.md shows them."""

import re
from collections import defaultdict
from importlib.metadata import version

from tests.support.stacks import ROOT

PAGE = ROOT / "docs" / "reference" / "models.md"
_START, _END = "<!-- `make sweep` writes from here -->\n", "<!-- to here -->\n"
_HEADS = ("fused", "own logits, in chunks", "own logits, whole", "TRL's")
_ROUTES = ("prefix tree", "forked state", "unpacked mixers", "distinct tokens", "none")


def head_of(outcome):
    head = outcome.features["head"]
    if head.active:
        return _HEADS["own logits" in head.reason]
    return _HEADS[2 if outcome.ours else 3]


def route_of(outcome):
    sharing = outcome.features["sharing"]
    return re.match(r"route: ([^;]+)", sharing.reason)[1] if sharing.active else "none"


def row_of(outcome):
    """The cells of the table's row that lists this family."""
    packing, sharing = outcome.features["packing"], outcome.features["sharing"]
    reasons = [outcome.features["head"].reason.partition("dropout draws")[0].rpartition("since ")[2]]
    reasons += [each.reason for each in (packing, sharing) if not each.active and "needs the" not in each.reason]
    reasons += re.findall(r"modules, since (.*?)(?:; dropout|$)", packing.reason, re.DOTALL)
    # Without the details that would give each family a row of its own.
    reasons = [re.sub(r" \(\w+Error: .*| a transformers\S+,", "", each, flags=re.DOTALL) for each in reasons if each]
    return head_of(outcome), route_of(outcome), "; ".join(reasons)


def write(outcomes):
    """`outcomes` has, for each family, that with its default attention first."""
    rows, not_built = defaultdict(list), defaultdict(list)
    for family, (outcome, *_) in outcomes.items():
        if outcome.not_built:
            not_built[outcome.not_built.split(". ")[0].replace("|", "/")].append(f"`{family}`")
        else:
            rows[row_of(outcome)].append(f"`{family}`&nbsp;{outcome.flops:.2f}")
    built = [each for runs in outcomes.values() for each in runs if each.errors]
    largest = {name: max(each.errors.get(name, 0) for each in built) for name in {n for it in built for n in it.errors}}
    order = sorted(rows, key=lambda row: (_HEADS.index(row[0]), _ROUTES.index(row[1]), -len(rows[row])))
    sharing = sum(len(families) for row, families in rows.items() if row[1] != "none")
    lines = [
        f"With transformers {version('transformers')} and TRL {version('trl')}, {sum(map(len, rows.values()))} of"
        f" {len(outcomes)} model types can be built tiny, and {sharing} of those share prompts.",
        f"The largest relative error is {largest['logprobs']:.0e} in log-probabilities, {largest['entropy']:.0e} in"
        f" entropies, {largest['gradient']:.0e} in gradients,",
        f"and {largest['router loss']:.0e} in a router's loss or its gradient.",
        "",
        "| head | route | why not a better one | model types, each with its share of the FLOPs |",
        "|---|---|---|---|",
        *(f"| {' | '.join(row)} | {', '.join(rows[row])} |" for row in order),
        "",
        "| not built, so not checked | what transformers says |",
        "|---|---|",
        *(f"| {' '.join(families)} | {reason} |" for reason, families in not_built.items()),
    ]
    replace_section(_START, lines)


def replace_section(start, lines):
    before, _, rest = PAGE.read_text().partition(start)
    PAGE.write_text(before + start + "\n" + "\n".join(lines) + "\n\n" + _END + rest.partition(_END)[2])
