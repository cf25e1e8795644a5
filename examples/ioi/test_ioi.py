"""Head patching for indirect object identification (Wang et al., arXiv 2211.00593), on prompts of unequal length.

graphicl check examples/ioi -k ioi. --model=openai-community/gpt2
"""

import numpy as np
import pandas as pd

import graphicl
from graphicl.edits import Replace
from graphicl.estimators.estimate import ratio_estimate
from graphicl.figures import Drawing, panels
from graphicl.plugin import claim
from graphicl.verdict import Above

NAMES = ["Mary", "John", "Tom", "James", "Dan", "Amy", "Martin", "Paul", "Alice", "Sarah"]
TEMPLATES = [
    "When {first} and {second} went to the shops, {giver} gave the bag to",
    "After {first} and {second} had lunch, {giver} passed a drink to",
    "While {first} and {second} were working late at the office, {giver} handed a letter to",
    "Then {first} and {second} got to the station, and {giver} decided to give a ticket to",
]
TOP_HEAD_COUNT = 5


def draw_head_effects(ioi_patching):
    means = ioi_patching.groupby(["block", "head"])[["moved", "gap"]].mean()
    effects = (means["moved"] / means["gap"]).unstack()
    figure, ((panel,),) = panels(1, 1, width=5, height=4)
    limit = effects.abs().max(axis=None)
    image = panel.pcolormesh(effects.columns, effects.index, effects, cmap="RdBu", vmin=-limit, vmax=limit)
    figure.colorbar(image, label="share of the logit difference restored")
    panel.set(xlabel="head", ylabel="block")
    return Drawing("Head patching", "Each head's clean output, patched in at the corrupt prompt's last token.", figure)


@graphicl.experiment(sizes={"pairs": 16}, grows="pairs", figure=draw_head_effects)
def ioi_patching(study, sizes):
    """Each head's effect on the logit of the receiver minus that of the giver, with one row for each pair and head.

    The corrupt prompt swaps the two roles. `moved` is the change that a patch makes, and `gap` is clean minus corrupt.
    """
    clean, corrupt, answers = [], [], []
    for pair in range(sizes.pairs):
        rng = study.random("ioi", pair)
        receiver, giver = rng.choice(NAMES, 2, replace=False).tolist()
        first, second = rng.permutation([receiver, giver])
        template = TEMPLATES[pair % len(TEMPLATES)]
        clean.append(template.format(first=first, second=second, giver=giver))
        corrupt.append(template.format(first=first, second=second, giver=receiver))
        answers.append([receiver, giver])

    heads = study.list_heads()
    blocks = sorted({block for block, _ in heads})
    states = study.states(clean, blocks, site="head")[:, :, 0]  # [pair, block, head, head width]
    patches = [Replace(block, states[:, blocks.index(block), head], site="head", head=head) for block, head in heads]
    clean_difference = study.outputs(clean, answers)[:, 0] @ [1, -1]
    differences = study.edited(corrupt, [[], *patches], answers)[:, :, 0] @ [1, -1]  # The first is unedited.
    table = pd.DataFrame({"pair": range(sizes.pairs), "gap": clean_difference - differences[:, 0]})
    table = table.merge(pd.DataFrame(heads, columns=["block", "head"]), how="cross")
    return table.assign(moved=(differences[:, 1:] - differences[:, :1]).ravel())


@claim("ioi.few-heads-carry-the-answer", source="an example", control=None)
def test_few_heads_carry_the_answer(ioi_patching, expect):
    """The separate patches of the five strongest heads add up to more than half of the logit difference.

    The heads are chosen on the first half of the pairs and tested on the second. Heads interact, so patching the five
    together need not give the sum of their effects.
    """
    moved = ioi_patching.pivot(index="pair", columns=["block", "head"], values="moved")
    selection_pairs, test_pairs = np.array_split(moved.index, 2)
    top_heads = moved.loc[selection_pairs].mean().nlargest(TOP_HEAD_COUNT).index
    gaps = ioi_patching.groupby("pair")["gap"].first()[test_pairs]
    estimate = ratio_estimate(moved.loc[test_pairs, top_heads].sum(axis=1), gaps, "pairs", "the logit difference")
    expect(estimate.with_details({"heads": " ".join(f"{block}.{head}" for block, head in top_heads)}), Above(0.5))
