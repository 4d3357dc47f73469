"""An online logistic regression on top of a frozen ranker, with a Gaussian posterior for each weight.

    logit = the ranker's logit + the sum of the weights of the impression's keys

A key is one feature value that has a weight, such as an ad, a brand, a user or a cross of two values.
`keys` describes impressions, `weights` holds the posterior, `learning` updates it, and `tuning` finds its priors.
"""
