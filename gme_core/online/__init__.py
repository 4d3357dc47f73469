"""An online logistic regression on top of a frozen ranker, with a Gaussian posterior for each weight.

    logit = the ranker's logit + the sum of the weights of the impression's keys

`keys` describes impressions, `weights` holds the posterior, `learning` updates it, and `tuning` finds its priors.
"""
