"""Checks every causal language model in transformers, and writes the table in docs/reference/models.md.

Run as `make sweep`. With family names, `python -m tests.sweep llama gpt2` checks only those, and writes nothing.
"""

import sys

from tests.support.worker import NEW, Worker
from tests.sweep import table
from tests.sweep.checking import check_family
from tests.sweep.shrinking import causal_families


def main(chosen):
    known = causal_families()
    if unknown := [family for family in chosen if family not in known]:
        sys.exit(f"transformers has no causal language model of the type {', '.join(unknown)}")
    outcomes, wrong = {}, []
    worker = Worker(NEW, patched=True)
    try:
        for family in chosen or known:
            outcomes[family] = [worker(check_family, family, eager) for eager in (False, True)]
            wrong += [family] * any(each.errors and not each.exact() for each in outcomes[family])
            errors = (each.not_built or f"{max(each.errors.values()):.0e}" for each in outcomes[family])
            first = outcomes[family][0]
            print(family, *errors, *([] if first.not_built else [f"{first.flops:.2f}", *table.row_of(first)[1:]]))
    finally:
        worker.close()
    if wrong:
        sys.exit(f"Wrong scores: {', '.join(wrong)}")
    if not chosen:
        table.write(outcomes)


if __name__ == "__main__":
    main(sys.argv[1:])
