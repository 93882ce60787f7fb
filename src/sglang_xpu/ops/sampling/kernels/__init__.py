"""Sampling in Triton, with no sort and no search for a threshold.

The filters keep a run of the likeliest tokens, and the kept token with the best score wins. So, wherever the run ends,
the winner outscores every token that ranks above it. Call such a token a *contender*. The nth likeliest token is one
with a chance of at most 1/n, so 150,000 tokens have about twelve at worst, and a model's usual logits two or three.

1. `sampling_scan` finds the contenders within each block of a row.
2. `sampling_merge` finds the row's among them, and calls them *finalists*. Their ranks rise as their scores fall.
3. `sampling_tally` counts and weighs, block by block, the tokens that rank above each finalist.
4. `sampling_choose` takes the first finalist that the filters keep.
"""
